"""`rows` and `from_rows`: the storage that backends read."""

import numpy as np
import pytest

import npumat as nm
from tests.operands import random

VALUES = random((2, 3, 70), "float32")
ARRAYS = [
    nm.quantize(VALUES, "int4", axis=2, group_size=32, symmetric=False),
    nm.quantize(VALUES, "int8", axis=2),
    nm.quantize(VALUES, "mxfp4_e2m1", axis=2),
]


@pytest.mark.parametrize("array", ARRAYS, ids=repr)
def test_they_are_inverses_and_copy_nothing(array):
    rows = array.T.rows(-2)
    again = type(array).from_rows(rows)
    assert rows.shape == again.shape == VALUES.shape
    assert np.array_equal(again.dequantize(), array.dequantize())
    assert np.shares_memory(again.rows(2).data, rows.data)
    with pytest.raises(ValueError, match="scales run along axis 2"):
        array.rows(0)


@pytest.mark.parametrize(
    "change",
    [
        {"format": "mxfp4_e2m1"},
        {"length": 72},
        {"group_size": 16},
        {"data": np.zeros((2, 3, 35), np.int16)},
        {"scales": np.ones((2, 3, 3), np.float64)},
        {"zero_points": np.zeros((2, 3, 2), np.int8)},
        {"group_index": np.full(70, 3, np.int32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_rows_that_do_not_fit_together_are_refused(change):
    with pytest.raises((TypeError, ValueError)):
        nm.AffineArray.from_rows(ARRAYS[0].rows(2)._replace(**change))


def test_prepare_copies_what_from_rows_shares():
    rows = ARRAYS[2][0].rows(1)
    rows = rows._replace(data=rows.data.copy())
    with nm.prepare(nm.MXArray.from_rows(rows).T, device="emu:rk3588") as layer:
        rows.data[:] = 0
        assert np.array_equal(layer.__getstate__()["weight"].T.codes, ARRAYS[2][0].codes)
