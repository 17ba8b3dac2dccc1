"""Each activation in float32, on every instruction set, against its definition in float64."""

import numpy as np
import pytest

from npumat._kernels.elementwise import scale_sums
from tests.operands import ACTIVATIONS


def activated(x, name):
    out = np.empty((1, len(x)), np.float32)
    assert scale_sums(np.float32([x]), None, None, None, out, name)
    return out[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_its_error_is_relative_even_in_the_tails(isa, name):
    sizes = np.concatenate([np.linspace(0, 100, 20001), np.geomspace(1e-30, 3e38, 500)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    expected = ACTIVATIONS[name](x.astype(np.float64))
    errors = np.abs(activated(x, name) - expected)
    assert np.all(errors <= 2e-5 * np.abs(expected) + 1e-35)
    assert np.all(errors <= 4e-7 * np.abs(x))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_that_are_not_finite(isa, name):
    expected = [np.nan, np.nan, np.inf, 0 if name == "relu" else np.nan]
    result = activated([np.nan, -np.nan, np.inf, -np.inf], name)
    assert np.array_equal(result, expected, equal_nan=True)
