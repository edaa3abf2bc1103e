"""Fails if Rust modules import each other in a circle.

Usage: check_imports.py SOURCE_DIR...

A name counts as belonging to the module that defines it, whatever re-export it came through. Modules are compared
with their siblings, each with all that is inside it; the items of their parent count as one more sibling.
Test code is left out, and so is `pub use`, which only names things.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

Name = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \br(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'""", re.DOTALL | re.VERBOSE
)
TEST_ONLY = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]")
CHILD = re.compile(r"\bmod (\w+);")
DEFINITION = re.compile(r"^(?:pub\S* )?(?:struct|enum|trait|type|fn|const|static|macro_rules!) (\w+)", re.MULTILINE)
USE = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([^;<]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


@dataclass
class Module:
    file: Path
    # What each imported name stands for, and the paths that the code depends on. Both are unresolved.
    aliases: dict[str, Name] = field(default_factory=dict)
    paths: list[Name] = field(default_factory=list)


def item_end(code: str, start: int) -> int:
    """Where the item, field or statement at `start` ends."""
    depth = 0
    for at in range(start, len(code)):
        depth += (code[at] in "{([") - (code[at] in "})]")
        if depth < 0:
            return at
        if depth == 0 and code[at] in ";},":
            return at + 1
    return len(code)


def product_code(file: Path) -> str:
    code = COMMENT_OR_LITERAL.sub(" ", file.read_text())
    while attribute := TEST_ONLY.search(code):
        code = code[: attribute.start()] + code[item_end(code, attribute.end()) :]
    return code


def imports(tree: str) -> Iterator[tuple[str, Name]]:
    """Each name that a `use` brings in, with its path."""
    prefixes: list[Name] = [()]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        written, _, alias = text.partition(" as ")
        segments = tuple(re.findall(r"\w+|\*", written))
        path = prefixes[-1] + segments
        if delimiter == "{":
            prefixes.append(path)
        elif segments:
            path = path[:-1] if path[-1] == "self" else path
            yield alias.strip() or path[-1], path
        if delimiter == "}":
            prefixes.pop()


def read_modules(file: Path, name: Name = ()) -> dict[Name, Module]:
    code = product_code(file)
    module = Module(file)
    defined = set(DEFINITION.findall(code))
    for is_public, tree in USE.findall(code):
        for alias, path in imports(tree):
            # A macro imports its own module's items for the place where it is expanded.
            if alias not in defined:
                module.aliases[alias] = path
            if not is_public:
                module.paths.append(path)
    module.paths += [tuple(path.split("::")) for path in PATH.findall(USE.sub("", code))]
    modules = {name: module}
    folder = file.parent if file.stem in ("lib", "mod") else file.with_suffix("")
    for child in CHILD.findall(code):
        single = folder / f"{child}.rs"
        modules |= read_modules(single if single.exists() else folder / child / "mod.rs", (*name, child))
    return modules


def definer(modules: dict[Name, Module], start: Name, path: Name) -> Name | None:
    """The module that defines what `path` names in the module `start`, unless another crate does."""
    here = start
    for index, segment in enumerate(path):
        alias = modules[here].aliases.get(segment)
        if segment == "crate":
            here = ()
        elif segment == "super":
            here = here[:-1]
        elif (*here, segment) in modules:
            here = (*here, segment)
        elif alias and segment not in ("*", alias[0]):
            return definer(modules, here, alias + path[index + 1 :])
        elif segment != "self":
            return here if index else None
    return here


def circles(source: Path) -> Iterator[str]:
    modules = read_modules(source / "lib.rs")
    # For each module, the siblings that it depends on, with one example.
    graph: dict[Name, dict[Name, str]] = defaultdict(dict)
    for name, module in modules.items():
        for path in module.paths:
            target = definer(modules, name, path)
            if target is None or target == name:
                continue
            depth = next(depth for depth in range(1, 99) if name[:depth] != target[:depth])
            user, used = ((*side, "self")[:depth] for side in (name, target))
            graph[user].setdefault(used, f"{module.file} uses {'::'.join(path)}")
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            steps = list(pairwise(reversed(error.args[1])))
        yield "\n".join(f"  {'::'.join(a)} -> {'::'.join(b)}: {graph[a][b]}" for a, b in steps)
        user, used = steps[-1]
        del graph[user][used]


def main() -> None:
    found = [circle for source in sys.argv[1:] for circle in circles(Path(source))]
    for circle in found:
        print(f"import circle; move what these share to a module below them:\n{circle}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
