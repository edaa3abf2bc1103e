"""Writes the codebooks of GGUF's IQ types as Rust, from the `gguf` package.

Usage: make_codebooks.py > kernels/src/format/codebooks.rs
"""

import textwrap
from typing import Any

from gguf import quants

HEADER = """\
//! The codebooks of GGUF's IQ types. Written by `scripts/make_codebooks.py`; do not edit.

use super::codebook::Codebook;"""
# IQ1_M shares IQ1_S's.
NAMES = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def pack(weights: list[int], levels: list[int]) -> int:
    """One entry, laid out as `Codebook` describes."""
    bits = 16 // len(weights)
    return sum(levels.index(weight) << (8 * (place % 2) + bits * (place // 2)) for place, weight in enumerate(weights))


def codebook(name: str, kind: Any) -> str:
    kind.init_grid()
    count, width = kind.grid_shape
    levels = list(kind.grid_map)
    entries = [pack(weights, levels) for weights in kind.grid.reshape(count, width).astype(int).tolist()]
    lines = textwrap.fill(" ".join(f"0x{entry:04x}," for entry in entries), 100)
    return (
        f"#[rustfmt::skip]\n"
        f"pub static {name}: Codebook<{count}, {width}> = Codebook::new(&{levels}, [\n"
        f"{textwrap.indent(lines, '    ')}\n"
        f"]);"
    )


if __name__ == "__main__":
    print(HEADER, *(codebook(name, getattr(quants, name)) for name in NAMES), sep="\n\n")
