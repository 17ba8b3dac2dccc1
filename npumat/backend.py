"""What a vendor implements: a list of primitive products, and a way to load a weight for one.

Argument checks, batches, bias, scales, decoding and rounding all happen above this interface.

A backend that is not `thread_safe` is entered by one thread at a time, never re-entered from a
finaliser, never entered in a forked child or after `close`, and never interrupted by Ctrl-C.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from npumat._errors import UnsupportedError

if TYPE_CHECKING:
    from npumat._dtypes import Array

__all__ = ["Backend", "Experts", "Mode", "Weight"]


class Mode(NamedTuple):
    """One primitive product, C[M,N] = A[M,K] @ B[K,N], for any positive M, K and N.

    `a` and `b` name what the backend is handed:

    - a NumPy or ml_dtypes type: an ndarray of that type, aligned, with any strides;
    - "int4": an int8 ndarray that holds -8 to 7;
    - "affine_int4" or "affine_int8" (`b` only): an `AffineArray`, which the backend decodes;
    - an MX format such as "mxfp8_e4m3": an `MXArray`, likewise.

    `c` is the type of the unrounded sums: float32 or wider, or int32 or wider. Integer sums
    must be exact; the caller keeps K small enough for `c` to hold them. A mode whose `c` is
    float16 or bfloat16 is used only for a result of that type, with no bias or scale to apply.
    """

    a: str
    b: str
    c: str
    #: The strategies that may pick it. "autotune" tries those that list it or "auto".
    strategies: tuple[str, ...] = ("auto",)
    #: Tells modes of equal types apart, and is shown in plans: a kernel, a layout.
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.a} x {self.b} -> {self.c}" + (f" ({self.variant})" if self.variant else "")


class Weight(ABC):
    """A matrix B, resident on a device."""

    #: The memory that it occupies.
    nbytes: int

    @abstractmethod
    def multiply(self, a: Any, out: Array) -> None:
        """Write `a @ B` to `out`: C-contiguous, of the mode's `c` type, apart from both."""

    @abstractmethod
    def read(self) -> Any:
        """B as it was handed to `load`, valid after `close`. Nobody need keep a host copy."""

    def close(self) -> None:  # noqa: B027
        """Free it. Called at most once, and before the backend's own `close`."""


class Experts(ABC):
    """The matrices w[E,N,K] of a native grouped product, resident on a device."""

    nbytes: int

    @abstractmethod
    def multiply(self, x: Array, offsets: Array) -> Array:
        """A new [M,N] array of x's type. Expert e has rows offsets[e] to offsets[e + 1]; M > 0."""

    @abstractmethod
    def read(self) -> Array:
        """w as it was handed to `load_experts`."""

    def close(self) -> None:  # noqa: B027
        """Free it. Called at most once, and before the backend's own `close`."""


class Backend(ABC):
    """One device. A new vendor needs `modes` and `load`; the rest is optional."""

    #: Whether software stands in for hardware.
    emulated: bool = False
    #: Whether it holds no C handles and may be entered at any time, in a forked child too.
    #: Such a backend and its weights are dropped rather than closed.
    thread_safe: bool = False
    #: The (M, K, N) of the products that check a mode at first use: enough to reach each kernel.
    check_shapes: Sequence[tuple[int, int, int]] = ((3, 64, 24),)

    @abstractmethod
    def modes(self) -> Sequence[Mode]:
        """The primitive products of this device, the preferred ones first."""

    @abstractmethod
    def load(self, mode: Mode, b: Any, *, keep: bool) -> Weight:
        """Make `b` [K,N] ready for `mode`.

        With `keep` the weight must not depend on `b` afterwards. Without, it is closed after
        this one product, and may borrow `b`. UnsupportedError means that this device will not
        take the weight (another may); DeviceError that a call failed.
        """

    def check(self, mode: Mode, b: Any) -> None:  # noqa: B027
        """Raise UnsupportedError, without touching the device, if `load` cannot take this `b`."""

    def load_experts(self, w: Array, strategy: str, *, keep: bool) -> Experts | None:
        """A native grouped product for float `w` and an x of the same type, or None for `load`."""
        return None

    def grouped_backward(
        self, x: Array, w: Array, grad: Array, offsets: Array, strategy: str
    ) -> tuple[Array, Array] | None:
        """Native (dinput in x's type, dweights in float32), or None to build them on `load`."""
        return None

    def cross(self, a: Array, b: Array) -> Array:
        """The cross products of the rows of two [M,3] arrays of one type, M > 0, in that type."""
        raise UnsupportedError("it has no cross product")

    def matrix_diag(
        self, x: Array, k: tuple[int, int], shape: tuple[int, int], padding: Array, align: str
    ) -> Array:
        """MatrixDiagV3 on checked arguments: x is [batch, diagonals, length], padding is 0-d.

        Returns a new [batch, *shape] array. It, or x, may be empty.
        """
        raise UnsupportedError("it has no matrix_diag")

    def describe(self) -> dict[str, Any]:
        """JSON facts for `npumat probe`: "name", versions, library paths."""
        return {"name": type(self).__name__}

    def stats(self) -> Mapping[str, float]:
        """Counters. Shared names: handles and bytes (both live), and the running totals
        pack_seconds, run_seconds and unpack_seconds."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Free everything. Called at most once."""
