"""Lets a prepared weight stand for `b` in the NumPy calls that are its product."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from npumat._arguments import check_out_is_array
from npumat._arrays import as_array, as_integer
from npumat._dtypes import Array
from npumat._quant import QuantizedArray

_MATRIX_AXES = (-2, -1)


class Layer:
    """A weight that is `b` in a product, and is no array otherwise."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _matmul(self, a: Any, out: Array | None, keywords: dict[str, Any]) -> Array:
        """`npumat.matmul(a, self, out=out, **keywords)`, with only the keywords that were given."""
        raise NotImplementedError

    def _explain(self, a: Any, out: Array | None, keywords: dict[str, Any]) -> Any:
        raise TypeError(f"explain cannot take a {type(self).__name__}")

    def __rmatmul__(self, a: Any) -> Array:
        return self._matmul(a, None, {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if ufunc is not np.matmul or method != "__call__":
            _refuse(f"np.{ufunc.__name__}")
        if any(isinstance(x, Layer) for x in keywords.get("out", ())):
            _refuse("out=")
        if inputs[1] is not self or isinstance(inputs[0], Layer):
            _refuse("the left side of a product")
        if not keywords:
            return self._matmul(inputs[0], None, keywords)
        (out,), dtype = keywords.pop("out", (None,)), keywords.pop("dtype", None)
        if set(keywords.get("axes", ())) <= {_MATRIX_AXES, (-1,)}:  # as `a @= layer` passes them
            keywords.pop("axes", None)
        if keywords:
            _refuse(f"np.matmul with {', '.join(keywords)}")
        return self._matmul(inputs[0], out, {} if dtype is None else {"out_dtype": dtype})

    def __array_function__(self, function: Any, _types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.shape or function is np.ndim:
            return getattr(self, function.__name__)
        if function not in _PRODUCTS:
            _refuse(f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1))
        return _PRODUCTS[function](*arguments, **keywords)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if dtype is None or np.dtype(dtype) != object:
            _refuse("a conversion to an array")
        element = np.empty((), object)  # as in np.array(layers, dtype=object)
        element[()] = self
        return element


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} cannot take a prepared weight, which is only the b of a product: a @ layer, "
        "np.matmul, np.dot, or an np.tensordot or np.einsum that sums over its rows"
    )


def _dot(a: Any, b: Any, out: Array | None = None) -> Array:
    if isinstance(a, Layer) or not isinstance(b, Layer):
        _refuse("the left side of a product" if isinstance(a, Layer) else "out=")
    if b.ndim <= 2:
        return b._matmul(a, out, {})
    return into(out, _tensordot(a, b, (-1, -2)))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = _operand(a), _operand(b)
    if not np.iterable(axes):
        count = as_integer(axes, "axes")
        axes = range(-count, 0), range(count)
    left, right = (np.ravel(side).tolist() for side in axes)
    if not len(left) == len(right) == 1:
        _refuse(f"np.tensordot over {len(left)} axes")
    labels = [[(side, axis) for axis in range(x.ndim)] for side, x in enumerate((a, b))]
    free = []
    for own, [axis] in zip(labels, (left, right), strict=True):
        if not -len(own) <= axis < len(own):
            raise ValueError(f"axis {axis} is out of range for {len(own)} axes")
        own[axis] = (2, 0)
        free += [label for label in own if label != (2, 0)]
    return _contract((a, b), labels, free, "this np.tensordot", {})


def _einsum(*arguments: Any, out: Array | None = None, dtype: Any = None, **ignored: Any) -> Array:
    if unknown := ignored.keys() - {"optimize", "order", "casting"}:
        _refuse(f"np.einsum with {', '.join(unknown)}")
    subscripts: list[list[Any]]
    if isinstance(arguments[0], str):
        text, arrow, result = arguments[0].replace(" ", "").partition("->")
        terms = [*text.split(","), *([result] if arrow else [])]
        subscripts = [[... if x == "@" else x for x in term.replace("...", "@")] for term in terms]
        operands, count = arguments[1:], text.count(",") + 1
    else:  # each operand is followed by its list of subscripts
        count = len(arguments) // 2
        operands = arguments[: 2 * count : 2]
        subscripts = [list(each) for each in (*arguments[1::2], *arguments[2 * count :])]
    if count != 2 or len(operands) != 2:
        _refuse(f"np.einsum of {len(operands)} operands")
    arrays = [_operand(x) for x in operands]
    labels = [_expanded(each, x.ndim) for each, x in zip(subscripts, arrays, strict=False)]
    every = labels[0] + labels[1]
    dots = sorted({label for label in every if isinstance(label, tuple)})
    if len(subscripts) > 2:
        wanted = [y for x in subscripts[2] for y in (dots if x is ... else [x])]
    else:
        wanted = dots + sorted(x for x in every if x not in dots and every.count(x) == 1)
    keywords = {} if dtype is None else {"out_dtype": dtype}
    return into(out, _contract(arrays, labels, wanted, "this np.einsum", keywords))


def _expanded(subscripts: list[Any], ndim: int) -> list[Any]:
    """With a label for each axis that an ellipsis stands for, numbered from its right."""
    count = ndim - len(subscripts) + 1
    labels = [y for x in subscripts for y in (zip(range(-count, 0)) if x is ... else [x])]
    if len(labels) != ndim:
        raise ValueError(f"np.einsum has {len(labels)} subscripts for an operand of {ndim} axes")
    return labels


def _contract(
    operands: Sequence[Any],
    labels: Sequence[Sequence[Hashable]],
    wanted: Sequence[Hashable],
    what: str,
    keywords: dict[str, Any],
) -> Array:
    """The product whose axes are `wanted`, given a label for each axis of the two operands."""
    step = 1 if isinstance(operands[1], Layer) else -1
    (a, layer), (of_a, of_b) = operands[::step], labels[::step]
    if isinstance(a, Layer) or not isinstance(layer, Layer):
        _refuse(what)
    batch, summed, columns = list(of_b[:-2]), of_b[-2:][0], list(of_b[1:][-1:])
    rows = [label for label in of_a if label not in of_b]
    result = rows + batch + columns
    unique = all(len(set(each)) == len(each) for each in (of_a, of_b, wanted))
    if not (unique and set(wanted) == set(result) and {*of_a} & {summed, *columns} == {summed}):
        _refuse(what)
    order = [of_a.index(label) for label in (*rows, *batch, summed) if label in of_a]
    if order != sorted(order):
        a = as_array(a, "a").transpose(order)
    if batch:  # one row meets each matrix; matmul gathers those that meet the same
        axes = (slice(None) if label in of_a else None for label in batch)
        a = a[(..., *axes, None, slice(None))]
    product = layer._matmul(a, None, keywords)
    product = product[..., 0, :] if batch else product
    return product.transpose([result.index(label) for label in wanted])


def _operand(x: Any) -> Any:
    return x if isinstance(x, (Layer, QuantizedArray)) else as_array(x, "a")


def into(out: Array | None, result: Array) -> Array:
    """The result, copied to `out` if that is given."""
    if out is None:
        return result
    check_out_is_array(out)
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    np.copyto(out, result, casting="same_kind")
    return out


_PRODUCTS: dict[Any, Callable[..., Array]] = {
    np.dot: _dot,
    np.tensordot: _tensordot,
    np.einsum: _einsum,
}
