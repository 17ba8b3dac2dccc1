"""Takes arrays and numbers from callers. Arrays become aligned, in this machine's byte order."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from npumat._dtypes import Array, DType, by_name, integer_range, is_float, name_of

#: An array of up to this size is taken to fit.
SMALL_BYTES = 2**26
_DEEPEST = 64  # NumPy's limit on axes


def as_array(x: Any, name: str) -> Array:
    """`x` as a numeric ndarray, without a copy where possible. Errors name the argument."""
    array: Array = x if type(x) is np.ndarray else _foreign(x, name)
    if not is_numeric(array.dtype):
        found = f"{type(x).__name__} of {array.dtype}" if array.ndim else type(x).__name__
        raise TypeError(f"{name} must be an array of numbers, not {found}")
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


@cache
def is_numeric(dtype: DType) -> bool:
    name = name_of(dtype)
    return is_float(name) or name in ("complex64", "complex128") or bool(integer_range(name))


def _foreign(x: Any, name: str) -> Array:
    # Either module may be absent, or half imported by another thread.
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma.core")
    if isinstance(x, getattr(torch, "Tensor", ())):
        return _from_torch(torch, x, name)
    if hasattr(masked, "MaskedArray") and _has_masked(masked, x, _DEEPEST):
        raise TypeError(f"{name} has masked elements; choose their value with {name}.filled()")
    try:
        if isinstance(x, bytes):
            return np.frombuffer(x, np.uint8)
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


def _has_masked(masked: Any, x: Any, depth: int) -> bool:
    """Whether `x`, or anything in its nested lists, has a mask that np.asarray would drop."""
    if not isinstance(x, (list, tuple)):
        return isinstance(x, masked.MaskedArray) and bool(masked.is_masked(x))
    if not any(issubclass(kind, (list, tuple, masked.MaskedArray)) for kind in set(map(type, x))):
        return False
    if not depth:  # a list that holds itself, say
        raise ValueError(f"an array may have at most {_DEEPEST} axes")
    return any(_has_masked(masked, item, depth - 1) for item in x)


def _from_torch(torch: Any, tensor: Any, name: str) -> Array:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense CPU tensor, not {tensor.layout} on {tensor.device}"
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    type_name = str(tensor.dtype).removeprefix("torch.")
    try:
        if type_name == "bfloat16" or type_name.startswith("float8"):
            bits = tensor.view(torch.int16 if type_name == "bfloat16" else torch.uint8)
            return np.asarray(bits.numpy().view(by_name(type_name)))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


def check_size(shape: tuple[int, ...], itemsize: int, what: str) -> None:
    """Refuse an array that cannot fit. Linux would grant it, and kill the process later."""
    size = math.prod(shape) * itemsize
    if size > SMALL_BYTES and size > _machine_bytes():
        raise TooLargeError(
            f"{what} of shape {shape} is too large: it needs {size / 2**30:,.1f} GiB, "
            f"and this machine has {_machine_bytes() / 2**30:,.1f} GiB of memory"
        )


class TooLargeError(ValueError, MemoryError):
    """NumPy raises either of the two for such a shape, so callers may catch either."""


@cache
def _machine_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return sys.maxsize


def expect(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def as_integer(value: Any, name: str) -> int:
    if not isinstance(value, (bool, np.bool_)):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def whole_number(value: Any, name: str, least: int = 0, most: int = 2**63 - 1) -> int:
    number = as_integer(value, name)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return number


def check_options(backend: str, unknown: Iterable[str], known: str) -> None:
    """Refuse the options of `npumat.device` that a backend does not have."""
    if unknown:
        raise TypeError(f"{backend} has no option {', '.join(unknown)}; it takes {known}")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def slices(start: int, stop: int, step: int) -> list[slice]:
    """Runs of `step` that cover the range. The last may be shorter."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
