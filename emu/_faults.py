"""Fault injection: the switches that every virtual runtime understands."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields

_SIZES = {"k": 2**10, "m": 2**20, "g": 2**30}


@dataclass(slots=True)
class Faults:
    """What a virtual runtime should do wrong. Fields may be changed between calls.

    `fail`, `timeout`, `interrupt` and `crash` count down with each C call (each call of
    `function`, if that is given), and fire once, when they reach zero: 1 is the next call.
    """

    #: That call returns an error. A call that frees something still frees it.
    fail: int | None = None
    #: That call returns the vendor's time-out error.
    timeout: int | None = None
    #: Ctrl-C arrives during that call.
    interrupt: int | None = None
    #: The process dies in that call.
    crash: int | None = None
    #: The only C function that the four counts above apply to.
    function: str | None = None
    #: The device's memory, in bytes.
    memory: int | None = None
    #: The file descriptors that the runtime may hold.
    fds: int | None = None
    #: Products succeed, and write zeros.
    zeros: bool = False
    #: Products read subnormal operands as zero.
    flush_subnormals: bool = False
    #: The version of the vendor's software to act as. Read when the runtime is made.
    version: str | None = None
    #: Products read NaN as zero.
    nan_as_zero: bool = False
    #: A mask of the Rockchip cores on which every run fails: 4 is an RK3583.
    dead_cores: int | None = None
    #: Larger Rockchip buffers fail, as on a board without an IOMMU.
    max_buffer: int | None = None
    #: An Intel GPU finishes nothing, until this is switched off.
    hang: bool = False
    #: An Intel GPU is reset instead of finishing its next work, and this runtime has lost it.
    reset: bool = False

    @classmethod
    def parse(cls, text: str) -> Faults:
        """Read a list such as "zeros,fail=3,memory=512M"."""
        types = {field.name: str(field.type) for field in fields(cls)}
        faults = cls()
        for item in filter(None, map(str.strip, text.split(","))):
            name, _, value = (part.strip() for part in item.partition("="))
            name = name.lower().replace("-", "_")
            if name not in types:
                raise ValueError(f"unknown fault {name!r}; the faults are {', '.join(types)}")
            setattr(faults, name, _read(name, types[name], value))
        return faults

    @classmethod
    def from_environment(cls) -> Faults:
        try:
            return cls.parse(os.environ.get("NPUMAT_FAULTS", ""))
        except ValueError as error:
            raise ValueError(f"NPUMAT_FAULTS: {error}") from None


def _read(name: str, type_: str, value: str) -> bool | int | str:
    if type_ == "bool":
        if value not in ("", "0", "1"):
            raise ValueError(f"fault {name} takes no value, 0 or 1, not {value!r}")
        return value != "0"
    if not value:
        raise ValueError(f"fault {name} needs a value, as in {name}=3")
    if type_.startswith("str"):
        return value
    unit = _SIZES.get(value[-1].lower(), 1)
    digits = value[:-1] if unit > 1 else value
    if not digits.isdecimal():
        raise ValueError(f"fault {name} needs a whole number, not {value!r}")
    return int(digits) * unit
