"""What librknnrt knows of element types, matmul types, chips, and its own versions."""

from __future__ import annotations

import re
from typing import NamedTuple

FAIL, TIMEOUT, MALLOC_FAIL, PARAM_INVALID, CTX_INVALID, NO_MEMORY = -1, -2, -4, -5, -7, -12
NORMAL, NATIVE, TRANSPOSED = 0, 1, 2
PER_CHANNEL, PER_GROUP = 2, 4


class Element(NamedTuple):
    dtype: str  # of the unpacked values
    bits: int
    code: int  # its rknn_tensor_type


F32, F16, BF16 = Element("float32", 32, 0), Element("float16", 16, 1), Element("bfloat16", 16, 11)
I32, I16 = Element("int32", 32, 6), Element("int16", 16, 4)
I8, I4 = Element("int8", 8, 2), Element("int8", 4, 10)


class Elements(NamedTuple):
    a: Element
    b: Element
    c: Element


#: By rknn_matmul_type.
TYPES = {
    1: Elements(F16, F16, F32),
    2: Elements(I8, I8, I32),
    3: Elements(I8, I8, I8),
    4: Elements(F16, F16, F16),
    5: Elements(F16, I8, F32),
    6: Elements(F16, I8, F16),
    7: Elements(F16, I4, F32),
    8: Elements(F16, I4, F16),
    9: Elements(I8, I8, F32),
    10: Elements(I4, I4, I16),
    11: Elements(I8, I4, I32),
    12: Elements(F16, I4, BF16),
    15: Elements(I8, I4, F16),
}
TRANSPOSED_TYPES = (1, 2, 4)
PER_CHANNEL_TYPES = (2, 3, 5, 7, 8, 11)
#: These take groups, and keep their scales in a float16 table.
PER_GROUP_TYPES = (7, 8, 9, 15)
#: Binding a normal-layout B of these kills the real library.
NATIVE_ONLY_TYPES = (8, 9, 10, 11, 12, 15)


class Chip(NamedTuple):
    name: str
    types: tuple[int, ...]
    cores: int
    #: The columns of a tile of B when A has 8 bits.
    columns: int
    #: The width of a run of native A or C.
    run_bytes: int = 16
    #: B is cut into segments of this many rows, and each is tiled separately.
    k_segment: int = 4096
    max_k: int | None = None

    def tile(self, type_: int) -> tuple[int, int]:
        """The (sub_n, sub_k) of native B. Both follow the width of A, not of B."""
        bits = TYPES[type_].a.bits
        return self.columns * 8 // bits, min(32, self.run_bytes * 32 // bits)

    def run(self, element: Element) -> int:
        """The elements in a run of native A or C."""
        return self.run_bytes * 8 // element.bits


_RK356X = Chip("rk3566", (1, 2), cores=1, columns=16, run_bytes=8, k_segment=2**31, max_k=14336)
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("rk3588", (1, 2, 3, 4, 9, 10), cores=3, columns=32, k_segment=8192),
        Chip("rk3576", (1, 2, 4, 5, 7, 8, 11, 12), cores=2, columns=32),
        Chip("rk3562", (1, 2, 4, 8, 15), cores=1, columns=16),
        _RK356X,
        _RK356X._replace(name="rk3568"),
        Chip("rv1126b", (), cores=1, columns=32),
    )
}

DRIVER_VERSION = "0.9.8"
_OBSERVED, _OBSERVED_BUILD = "2.3.2", "429f97ae6b@2025-04-09T09:09:27"
_OLDEST = (1, 5, 2)
_TYPE_SINCE = {1: _OLDEST, 2: _OLDEST, 10: (1, 6), 9: (2, 1), 12: (2, 3), 15: (2, 3, 2)}
_FUNCTION_SINCE = {
    "rknn_mem_sync": (1, 6),
    "rknn_create_mem2": (2, 0),
    "rknn_matmul_set_quant_params": (2, 0),
    "rknn_matmul_get_quant_params": (2, 0),
    "rknn_matmul_set_dynamic_shape": (2, 0),
    "rknn_B_normal_layout_to_native_layout": (2, 0),
    "rknn_matmul_create_dynamic_shape": (2, 1),
}


class Version(NamedTuple):
    """A release of the library. One later than 2.3.2 behaves as that does."""

    number: tuple[int, ...]
    text: str

    @classmethod
    def parse(cls, text: str | None) -> Version:
        text = text or _OBSERVED
        found = re.fullmatch(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})([a-z]\d{1,3})?", text)
        number = tuple(map(int, found.groups()[:3])) if found else ()
        if number < _OLDEST:
            raise ValueError(
                f"version must be a librknnrt release from 1.5.2 on, such as 1.6.0, not {text!r}"
            )
        return cls(number, text)

    @property
    def banner(self) -> str:
        return f"{self.text} ({_OBSERVED_BUILD if self.text == _OBSERVED else 'virtual'})"

    @property
    def takes_short_b(self) -> bool:
        """Whether it was seen to read all of a native B through a window that is shorter."""
        return self.text in (_OBSERVED, "1.6.0")

    def has_type(self, type_: int) -> bool:
        return self.number >= _TYPE_SINCE.get(type_, (2, 0))

    def has_function(self, name: str) -> bool:
        if name == "rknn_matmul_create_dyn_shape":
            return self.number[:2] == (2, 0)
        return self.number >= _FUNCTION_SINCE.get(name, _OLDEST)
