"""What a device's backend implements: a list of primitive products, and loading B for one of them.

Argument checks, bias, scales, decoding and rounding all happen above this interface. Each optional
method has a fallback that is built on `load`.

A backend that is not `thread_safe` is entered by one thread at a time, never re-entered from a
finaliser, never entered in a forked child or after `close`, and never interrupted by a Python
signal handler.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from npumat._errors import UnsupportedError

if TYPE_CHECKING:
    from npumat._dtypes import Array

__all__ = ["Backend", "Cpu", "Experts", "Mode", "QuantizedRows", "Weight"]


class Mode(NamedTuple):
    """One primitive product, C[M,N] = A[M,K] @ B[K,N], for any positive M, K and N.

    `a` and `b` name what the backend is handed:

    - a NumPy or ml_dtypes type: an ndarray of that type, aligned, with any strides;
    - "int4": an int8 ndarray that holds -8 to 7;
    - "affine_int4" or "affine_int8" (`b` only): an `AffineArray`, which the backend decodes;
    - "offset_uint4" or "offset_uint8" (`b` only): an `AffineArray` with offsets, likewise;
    - "nvfp4", or an MX format such as "mxfp8_e4m3": an `MXArray`, likewise.

    `c` is the type of the unrounded sums: float32 or wider, or int32 or wider. Integer sums
    must be exact; the caller keeps K small enough for `c` to hold them. A mode whose `c` is
    float16 or bfloat16 is used only for a result of that type, with no bias or scale to apply.
    """

    a: str
    b: str
    c: str
    #: The strategies that may pick it. "autotune" tries those that list it or "auto". A mode that
    #: lists "fast" serves only compute="fast", and may round A to int8 in blocks of 32 along K.
    strategies: tuple[str, ...] = ("auto",)
    #: Tells modes of equal types apart, and is shown in plans: a kernel, a layout.
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.a} x {self.b} -> {self.c}" + (f" ({self.variant})" if self.variant else "")


class QuantizedRows(NamedTuple):
    """How a quantised array is stored: values [..., R, K], with the summed axis last.

    `array.rows(axis)` gives it, and `from_rows` makes an array of it. Never write to its arrays.
    """

    #: Such as "int4" or "mxfp8_e4m3".
    format: str
    #: uint8 [..., R, bytes], contiguous along a row. Signed codes are two's complement. Four-bit
    #: formats have two codes a byte, the even index in the low nibble; the others have one.
    data: Array
    #: [..., R, groups]. MX: E8M0 bytes, as uint8. Others: float16, bfloat16 or float32.
    scales: Array
    #: int8, shaped like `scales`, or None if symmetric. A value is (code - zero point) * scale.
    #: For uint4 and uint8, the offsets, of the scales' type. A value is code * scale + offset.
    zero_points: Array | None
    #: K.
    length: int
    #: Elements to a group, K when there is one group. The last group may be ragged.
    group_size: int
    #: int32 [K], the group of each element, where that is not k // group_size (GPTQ's g_idx).
    group_index: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        stored: tuple[int, ...] = self.data.shape
        return stored if stored[-1] == self.length else (*stored[:-1], self.length)

    def select(self, index: Any) -> QuantizedRows:
        """The rows that a NumPy index over the axes before K picks."""
        zero_points = None if self.zero_points is None else self.zero_points[index]
        return QuantizedRows(
            self.format, self.data[index], self.scales[index], zero_points, *self[4:]
        )


class Cpu(NamedTuple):
    """The CPU of a board, as estimates model it. The defaults are an RK3588's."""

    #: Cycles a second on all its big cores together, counted as those of a Cortex-A76.
    cycles: float = 9.2e9
    #: Bytes a second that they read from RAM.
    bandwidth: float = 25e9
    #: Whether they have int8 dot products.
    dot_products: bool = True


class Weight(ABC):
    """A matrix B, or a batch of them, resident on a device."""

    #: The memory that it occupies.
    nbytes: int
    #: The types of `out` that `multiply_scaled` takes. It rounds once to float16 or bfloat16.
    scaled_types: Sequence[str] = ("float32",)
    #: Those that `multiply_scaled` applies after the bias, if it gets one as a further argument.
    activations: Sequence[str] = ()
    #: The columns of a `window` start at a multiple of this.
    column_step: int = 1

    @abstractmethod
    def multiply(self, a: Any, out: Array) -> None:
        """Write `a @ B` to `out`: C-contiguous, of the mode's `c` type, apart from both."""

    def multiply_scaled(
        self, a: Array, rows: Array | None, columns: Array | None, bias: Array | None, out: Array
    ) -> bool:
        """Write `(a @ B) * rows[:, None] * columns + bias` to C-contiguous `out`, for two matrices.

        Those three are contiguous float32, or None, and go in that order, in float32. Or do nothing
        and return False, as it must if a scale in `rows` is beyond 2^40 or 2^-40.
        """
        return False

    @abstractmethod
    def read(self) -> Any:
        """B as it was handed to `load`, valid after `close`. Nobody need keep a host copy."""

    def window(self, rows: int, columns: slice) -> Weight:
        """B[..., :rows, columns] in the same memory, for one product. It is never closed.

        Rows are left out only of a weight from `load_writable` that is not quantised. They are
        finite, so they may be multiplied by zeros.
        """
        raise NotImplementedError

    def write(self, b: Any, row: int, column: int) -> None:
        """Overwrite part of a weight from `load_writable`, whose top left corner is given.

        It must not fail, so what could is left to the next product. A quantised `b` has all of K.
        """
        raise NotImplementedError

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
    #: Such a backend, and the weights that it keeps, are dropped rather than closed.
    thread_safe: bool = False
    #: Whether `load` without `keep` costs nothing. If so, a product with very few columns is
    #: handed over as its transpose, so that the large operand is B.
    reads_in_place: bool = False
    #: Whether it has `load_writable`, and each weight that it keeps has `window`. If not, a weight
    #: that grows is loaded in pieces.
    writes_in_place: bool = False
    #: The CPU of its board, for the estimates of every device that it is compared with.
    cpu: Cpu | None = None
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

    def multiply_once(self, mode: Mode, a: Any, b: Any, out: Array) -> None:
        """Write the product of two matrices to `out`, as `Weight.multiply` does."""
        self.check(mode, b)
        weight = self.load(mode, b, keep=False)
        try:
            weight.multiply(a, out)
        finally:
            weight.close()

    def load_batch(self, mode: Mode, b: Any, *, keep: bool) -> Weight | None:
        """As `load`, for `b` [..., K, N]; or None to have its matrices loaded one by one.

        The weight's `multiply` gets `a` [..., M, K] and `out` [..., M, N], with b's leading axes.
        """
        return None

    def load_writable(self, mode: Mode, b: Any) -> Weight | None:
        """As `load` or `load_batch` with `keep`, for a weight whose `write` may get any values."""
        raise NotImplementedError

    def estimate(
        self, mode: Mode, shape: tuple[int, int, int, int], keep: bool, cpu: Cpu
    ) -> float | None:
        """The seconds that (count, M, K, N) products should take in one call, or None if unknown.

        Without `keep`, that includes loading B. It serves `device="a|b"`, and touches no device.
        """
        return None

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
