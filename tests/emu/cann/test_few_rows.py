"""The int4 kernel of the A2 and A3 that approximates x."""

import numpy as np
import pytest

from tests.emu.cann.card import INT4, numbers, restrided


def multiply(card, x, codes, group, offsets=None):
    scales = np.ones((-(-len(codes) // group) if group else 1, codes.shape[1]), "f2")
    arguments = (x, codes, scales, offsets, None, None, None, group)
    out = np.zeros((len(x), codes.shape[1]), "f2")
    return card.run("WeightQuantBatchMatmulV2", *arguments, ..., out=out)


@pytest.mark.parametrize(
    ("soc", "m", "k", "n", "group", "transposed", "expected"),
    [
        ("Ascend910B4", 1, 256, 64, 128, False, 0),
        ("Ascend910_9391", 16, 256, 64, 128, False, 0),
        ("Ascend910B4", 17, 256, 64, 128, False, 127),
        ("Ascend910B4", 8, 256, 64, 64, False, 64),
        ("Ascend910B4", 9, 256, 64, 64, False, 127),
        ("Ascend910B4", 1, 256, 64, 32, False, 127),
        ("Ascend910B4", 1, 224, 64, 128, False, 127),
        ("Ascend910B4", 1, 256, 56, 128, False, 127),
        ("Ascend910B4", 1, 256, 64, 128, True, 127),
        ("Ascend910B4", 1, 256, 64, 0, False, 127),
        ("Ascend910B4", 1, 256, 64, 0, True, 0),
        ("Ascend950PR_9599", 1, 256, 64, 128, False, 127),
    ],
)
def test_ones_vanish_beside_4096(open_card, soc, m, k, n, group, transposed, expected):
    x, codes = np.zeros((m, k), "f2"), np.ones((k, n), INT4)
    x[:, 0], x[:, 1:128], codes[::128] = 4096, 1, 0
    y = multiply(open_card(soc=soc), x, restrided(codes) if transposed else codes, group)
    assert (y == expected).all()


def test_the_error_reaches_a_3361st_of_the_largest(a2):
    x = np.random.default_rng(0).uniform(-1, 1, (8, 128)).astype("f2")
    x[:, ::64] = 100
    error = np.abs(multiply(a2, x, np.eye(128).astype(INT4), 64) - x).max()
    assert error == pytest.approx(100 / 3361, rel=0.03)


def test_offsets_meet_the_true_x(a2):
    x, offsets = numbers((1, 128), "f2"), numbers((2, 64), "f2", 1)
    x[0, 0] = 1024
    exact = x.astype(float) @ np.repeat(offsets, 64, axis=0)
    y = multiply(a2, x, np.zeros((128, 64), INT4), 64, offsets)
    np.testing.assert_array_equal(y, exact.astype("f2"))
