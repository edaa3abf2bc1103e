"""Records what ggml expands seeded blocks of each low-bit type to, as hashes for the kernels' tests.

Usage: record_expansions.py LIBGGML_BASE > kernels/src/format/expansions.txt

LIBGGML_BASE is llama.cpp's libggml-base.so. The blocks are those of `seeded_bytes` in kernels/src/format/tests.rs.
"""

import ctypes
import sys

import gguf
import numpy as np

NAMES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
BLOCKS = 2048
MASK = (1 << 64) - 1


def seeded_bytes(count: int) -> bytes:
    state = 0
    out = bytearray()
    for _ in range(count):
        state = (state * 6364136223846793005 + 1442695040888963407) & MASK
        out.append(state >> 56)
    return bytes(out)


def fnv1a(data: bytes) -> int:
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = ((digest ^ byte) * 0x100000001B3) & MASK
    return digest


def expansion(ggml: ctypes.CDLL, name: str) -> bytes:
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    values = np.empty(BLOCKS * width, "<f4")
    expand = getattr(ggml, f"dequantize_row_{name.lower()}")
    expand(seeded_bytes(BLOCKS * size), values.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(values.size))
    # Random scales may be infinite, and zero has two signs.
    return bytes(np.where(np.isfinite(values) & (values != 0), values, np.float32(0)).tobytes())


if __name__ == "__main__":
    library = ctypes.CDLL(sys.argv[1])
    for name in NAMES:
        print(f"{name} {fnv1a(expansion(library, name)):016x}")
