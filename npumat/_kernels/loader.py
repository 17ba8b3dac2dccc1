"""Finds the compiled kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from npumat._ffi.fork import import_module


@cache
def native(family: str, package: str = "npumat._kernels") -> Any:
    """The module built from `package`'s c/`family`/; None if it is absent or NPUMAT_NATIVE=0."""
    if os.environ.get("NPUMAT_NATIVE", "").strip() == "0":
        return None
    try:
        return import_module(f"{package}._c_{family}")
    except ImportError:
        return None


def describe() -> str:
    """What the kernels run on, such as "avx2", "neon+dotprod", "portable" (plain C) or "numpy"."""
    pool = native("pool")
    return "numpy" if pool is None else str(pool.level())


def instruction_sets() -> tuple[str, ...]:
    """Everything that `forced` takes here, the best last."""
    pool = native("pool")
    return ("numpy", *(() if pool is None else pool.levels()))


@contextmanager
def forced(name: str) -> Iterator[None]:
    """Run every kernel of the process on one of `instruction_sets()`: for tests and benchmarks."""
    if name == describe():
        yield
    elif name == "numpy":
        with _switched_off():
            yield
    elif name in instruction_sets():
        pool, before = native("pool"), describe()
        pool.set_level(name)
        try:
            yield
        finally:
            pool.set_level(before)
    else:
        raise ValueError(f"name must be one of {', '.join(instruction_sets())}, not {name!r}")


@contextmanager
def _switched_off() -> Iterator[None]:
    before = os.environ.get("NPUMAT_NATIVE")
    os.environ["NPUMAT_NATIVE"] = "0"
    native.cache_clear()
    try:
        yield
    finally:
        if before is None:
            del os.environ["NPUMAT_NATIVE"]
        else:
            os.environ["NPUMAT_NATIVE"] = before
        native.cache_clear()
