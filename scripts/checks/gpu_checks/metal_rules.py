"""Checks the Metal source against rules of Apple's compiler that the emulator's front end does not enforce.

The rules come from Metal's specification and from working shaders. Apple's compiler itself does not run here.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from .metal_source import LIBRARIES, OPENCL, STAND_INS, clang, pasted, products
from .setup import Setup, require

ATTRIBUTES = {
    "buffer",
    "max_total_threads_per_threadgroup",
    "thread_index_in_threadgroup",
    "threadgroup",
    "threadgroup_position_in_grid",
}
ADDRESS_SPACE = r"\b(__global|__local|__private|__constant)\b"
BANNED_NODES = {
    "LambdaExpr",
    "GotoStmt",
    "CXXNewExpr",
    "CXXDeleteExpr",
    "CXXDynamicCastExpr",
    "CXXTypeidExpr",
    "GCCAsmStmt",
}
FUNCTIONS = {"CXXConstructorDecl", "CXXMethodDecl", "CXXDestructorDecl", "FunctionDecl"}
VARIABLES = {"ParmVarDecl", "VarDecl", "FieldDecl", "TypedefDecl"}
CASTS = {"CXXStaticCastExpr", "CStyleCastExpr", "CXXReinterpretCastExpr"}

# Code that Apple's compiler refuses, and a part of what the checker must say of it.
PLANTED_CODE = [
    ("INLINE float first(const float* x) { return *x; }", "names no address space"),
    ("INLINE void clear(float& x) { x = 0; }", "names no address space"),
    ("INLINE uint first(Address from) { const uint* x = at<uint>(from); return *x; }", "names no address space"),
    ("INLINE void clear(SHARED float* x) { float* y = x; *y = 0; }", "names no address space"),
    ("INLINE float one() { return [] { return 1.0f; }(); }", "LambdaExpr"),
    ("INLINE void leave() { goto end; end: return; }", "GotoStmt"),
    ("struct Base {}; struct Child : Base {};", "a derived class"),
    ("INLINE uint one() { const unsigned long long x = 1; return uint(x); }", "long long"),
    ("INLINE uint one() { const uint vertex = 1; return vertex; }", "error:"),
    ("INLINE void quad() {}", "quad"),
    ("const float HALVES[2] = {1, 2};", "is not `constant`"),
    ("INLINE float size(int x) { return metal::fabs(x); }", "ambiguous"),
    ("struct Either { union { uint bits; float value; }; };", "a union"),
]
# The same for slips in `KERNEL`, which the emulator replaces with its own.
PLANTED_CHANGES = [
    ("reinterpret_cast<threadgroup uchar*>(workspace)", "workspace", "place_of"),
    ("[[thread_index_in_threadgroup]]", "[[thread_index_in_group]]", "unknown attribute"),
]


def parse(flags: list[str], source: str) -> tuple[list[str], str]:
    """The errors, and the output."""
    done = clang([*flags, "-fsyntax-only", "-fno-color-diagnostics"], source)
    errors = [line for line in done.stderr.splitlines() if "error:" in line]
    return errors or ([done.stderr] if done.returncode else []), done.stdout


def faults_as_cpp14(source: str) -> list[str]:
    """With the real `KERNEL`, and with address spaces that do not convert to each other."""
    unknown = sorted(set(re.findall(r"\[\[(\w+)", source)) - ATTRIBUTES)
    language = ["-x", "c++", "-std=c++14", "-fno-exceptions", "-fno-rtti", "-flax-vector-conversions=none"]
    target = ["--target=aarch64-apple-macos", "-nostdinc", "-I", str(STAND_INS / "strict")]
    warnings = ["-pedantic-errors", "-Wno-unknown-attributes"]
    # The stand-in library has a macro by this attribute's name.
    errors, _ = parse(language + target + warnings, source.replace("[[threadgroup(", "[[threadgroup_slot("))
    return [f"unknown attribute {name}" for name in unknown] + errors


def faults_of_node(line: str, kind: str) -> list[str]:
    """In C++ for OpenCL, a pointer or reference with no address space shows as `__generic`."""
    written = re.search(r"(\w*) '([^']*)'", line)
    name, type_ = written.groups() if written else ("", "")
    if kind == "FunctionDecl":
        type_ = type_.split("(")[0]
    is_typed = kind in VARIABLES | CASTS or kind == "FunctionDecl"
    # With a space after it, the sign is an operator in a size.
    pointee = re.match(r"(.*?)[*&](?! )", type_)
    is_variable = kind == "VarDecl"
    rules = {
        f"`{name}` of type `{type_}` names no address space": (
            is_typed and pointee and not re.search(ADDRESS_SPACE, pointee[1])
        ),
        f"`{name}` at program scope is not `constant`": line[1:].startswith("-VarDecl") and "__constant" not in type_,
        f"`{name}` is static": is_variable and re.search(r"' (static|extern)\b", line) and "constexpr" not in line,
        f"`{name}` is of type `{type_}`": is_typed and re.search(r"\blong (long|double)\b", type_),
        kind: kind in BANNED_NODES,
        "a derived class": re.search(r"-(virtual )?(public|private|protected) '", line),
        # No shader was found that has one in a kernel's argument.
        "a union": kind == "CXXRecordDecl" and " union " in line,
    }
    return [fault for fault, is_broken in rules.items() if is_broken]


def faults_in_syntax_tree(source: str) -> list[str]:
    extensions = ["-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"]
    target = ["--target=nvptx64-nvidia-cuda", "-march=sm_80", "-Xclang", "-target-feature", "-Xclang", "+ptx70"]
    library = ["-I", str(STAND_INS), "-Dconstant=__constant", "-DARGUMENTS(T)=__constant T&"]
    warnings = ["-Wall", "-Werror", "-Wno-unused-function", "-Wpre-c++17-compat"]
    errors, tree = parse([*OPENCL, *extensions, *target, *library, *warnings, "-Xclang", "-ast-dump"], source)
    # The stand-in library comes before our first declaration.
    start = re.search(r"^\|-TypedefDecl .* Address '", tree, re.M)
    require(start is not None, f"clang gave no syntax tree: {errors}")
    faults = set()
    is_in_implicit_function = False
    for line in tree[start.start() if start else 0 :].splitlines():
        node = re.search(r"(\w+) 0x\w+ ", line)
        kind = node[1] if node else ""
        if kind in FUNCTIONS:
            is_in_implicit_function = " implicit " in line
        if not (is_in_implicit_function and kind in ("ParmVarDecl", "FunctionDecl")):
            faults.update(faults_of_node(line, kind))
    return errors + sorted(faults)


def faults_in(source: str) -> list[str]:
    return faults_as_cpp14(source) + faults_in_syntax_tree(source)


def strict_faults() -> list[str]:
    """The faults of every library, with the products for all formats, for one, and for two."""
    sources = [pasted(file) for file in sorted(LIBRARIES.glob("*.metal"))]
    require(len(sources) > 0, f"{LIBRARIES} has no library")
    sources += [products("Q6_K", "Q6_K"), products("Q8_0", "F16")]
    return sorted({fault for source in sources for fault in faults_in(source)})


def planted_metal_faults(_setup: Setup) -> str:
    """The checker finds each fault, and for the right reason."""
    right = pasted(LIBRARIES / "hybrid.metal")
    planted = [(code, right + code, words) for code, words in PLANTED_CODE]
    planted += [(new, right.replace(old, new), words) for old, new, words in PLANTED_CHANGES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(faults_in, [source for _, source, _ in planted])
    for (code, _, words), faults in zip(planted, found, strict=True):
        require(any(words in fault for fault in faults), f"of `{code}`, the checker says {faults}")
    return f"each of {len(planted)} faults is refused"
