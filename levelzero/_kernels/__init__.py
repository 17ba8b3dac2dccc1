"""The GPU kernels: OpenCL C sources, the SPIR-V built from them, and the table that lists both."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from npumat.backend import Mode

FOLDER = Path(__file__).resolve().parent

#: Up to this many rows of A go to a module's second entry point.
FEW_ROWS = 8

#: How A and B lie in memory. The sources define each one.
Layout = Literal["plain", "quads", "blocks", "int4"]

_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "i8"}
_HALVES = ("float16", "bfloat16")
# The blocks of C that one sub-group of dpas.cl holds, down and across.
_DPAS_BLOCKS = {"blocks": (4, 2), "plain": (2, 2), "int4": (3, 1)}
_DPAS_SUB_GROUPS = 4
# With few rows, a group has two blocks of C, and its sub-groups share out K.
_FEW_ROWS_BLOCKS, _DPAS_SLICES = 2, 16


class Launch(NamedTuple):
    entry: str
    group_size: tuple[int, int, int]
    group_count: tuple[int, int, int]


class Program(NamedTuple):
    """One SPIR-V module, which serves one Mode."""

    name: str
    #: A's element type.
    type: str
    layout: Layout
    strategies: tuple[str, ...]
    #: The DPAS width that it needs, or 0 for none.
    width: int = 0

    @property
    def mode(self) -> Mode:
        b = "affine_int4" if self.layout == "int4" else self.type
        c = "int32" if self.type == "int8" else "float32"
        return Mode(self.type, b, c, self.strategies, self.name)

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.spv"

    def launch(self, m: int, n: int, count: int = 1) -> Launch:
        """The entry point and the grid that cover `count` matrices C[m,n]."""
        few, width = m <= FEW_ROWS, self.width
        if not width:
            size, rows, columns = ((32, 8, 1), 4, 32) if few else ((16, 16, 1), 64, 64)
        elif few:
            size, rows, columns = (width * _DPAS_SLICES, 1, 1), 8, width * _FEW_ROWS_BLOCKS
        else:
            down, across = _DPAS_BLOCKS[self.layout]
            size = (width * _DPAS_SUB_GROUPS, 1, 1)
            rows, columns = 8 * down, size[0] * across
        entry = f"{self.name}_rows" if few else self.name
        return Launch(entry, size, (-(-n // columns), -(-m // rows), count))


def _family(
    name: str, types: tuple[str, ...], layout: Layout, *strategies: str, width: int = 0
) -> list[Program]:
    return [Program(name.format(_SHORT[each]), each, layout, strategies, width) for each in types]


def _dpas(width: int) -> list[Program]:
    stem = f"dpas{width}_{{}}"
    return [
        *_family(stem, (*_HALVES, "int8"), "blocks", "auto", "tensor_core", width=width),
        *_family(f"{stem}_int4", _HALVES, "int4", "auto", width=width),
        *_family(f"{stem}_residue", _HALVES, "plain", "residue_first", "autotune", width=width),
    ]


#: Every module, the preferred ones first.
PROGRAMS = (
    *_dpas(16),
    *_dpas(8),
    *_family("dp4a_{}", ("int8",), "quads", "auto"),
    *_family("portable_{}", (*_HALVES, "float32", "int8"), "plain", "auto", "scalar"),
    *_family("portable_{}_int4", (*_HALVES, "float32"), "int4", "auto", "scalar"),
)
