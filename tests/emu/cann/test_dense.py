"""Float products, cross products and casts."""

import numpy as np
import pytest

from tests.emu.cann.card import BF16, numbers, restrided, wide


@pytest.mark.parametrize("dtype", ["f2", BF16, "f4"])
@pytest.mark.parametrize(
    ("operation", "left", "right"),
    [
        ("Mm", (3, 5), (5, 4)),
        ("Mm", (3, 0), (0, 4)),
        ("Mm", (0, 5), (5, 4)),
        ("BatchMatMul", (2, 3, 5), (1, 5, 4)),
        ("Matmul", (5,), (5,)),
        ("Matmul", (5,), (2, 5, 4)),
        ("Matmul", (2, 3, 5), (5,)),
        ("Matmul", (2, 1, 3, 5), (3, 5, 4)),
    ],
)
def test_products(a2, operation, left, right, dtype):
    a, b = numbers(left, dtype), numbers(right, dtype, 1)
    b = restrided(b) if b.ndim > 1 else b
    exact = wide(a) @ wide(b)
    out = a2.run(operation, a, b, ..., 0, out=np.ones(exact.shape, dtype))
    np.testing.assert_array_equal(wide(out), exact)


def ones(shape, dtype="f2"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("soc", "a", "b", "out", "math", "text"),
    [
        ("Ascend910B4", ones((2, 3)), ones((4, 2)), ones((2, 2)), 0, "K differs"),
        ("Ascend910B4", ones((1, 2, 2)), ones((2, 2)), ones((2, 2)), 0, "rank"),
        ("Ascend910B4", ones((2, 2)), ones((2, 2)), ones((2, 3)), 0, "shape"),
        ("Ascend910B4", ones((2, 2)), ones((2, 2)), ones((2, 2)).T, 0, "contiguous"),
        ("Ascend910B4", ones((2, 2), "i1"), ones((2, 2)), ones((2, 2)), 0, "not int8"),
        ("Ascend910_9391", ones((2, 2), BF16), ones((2, 2)), ones((2, 2)), 0, "mix"),
        ("Ascend910B1", *[ones((2, 2), BF16) for _ in "abc"], 2, "cubeMathType"),
        ("Ascend910B1", *[ones((2, 2)) for _ in "abc"], 3, "cubeMathType"),
        ("Ascend310P3", *[ones((2, 2), "f4") for _ in "abc"], 0, "cubeMathType"),
        ("Ascend910B", *[ones((2, 2), BF16) for _ in "abc"], 1, "not bfloat16"),
    ],
)
def test_refusals(open_card, soc, a, b, out, math, text):
    card = open_card(soc=soc)
    with card.refuses(161002, text):
        card.plan("Mm", a, b, out, math)


def test_the_310b_has_no_batched_product(open_card):
    card = open_card(soc="Ascend310B4")
    with card.refuses(561003, "does not model"):
        card.plan("BatchMatMul", ones((2, 1, 1)), ones((2, 1, 1)), ones((2, 1, 1)), 0)


@pytest.mark.parametrize(
    ("math", "expected"), [(0, 2**20 + 1), (1, 2**20), (2, np.inf), (3, 2**20), (4, 2**20 + 1)]
)
def test_cube_math_type_costs_precision(a5, math, expected):
    a = np.full((1, 1), 2**20 + 1, "f4")
    assert a5.run("Mm", a, ones((1, 1), "f4"), ..., math, out=ones((1, 1), "f4")) == expected


@pytest.mark.parametrize(
    ("soc", "operation", "last_rounding", "first_wide"),
    [
        ("Ascend950PR_9599", "Mm", "9.0.0", "9.1.0"),
        ("Ascend910B4", "Mm", "8.1", "8.5"),
        ("Ascend310P3", "Mm", "8.1", "8.5"),
        ("Ascend910A", "Mm", "8.1", "8.5"),
        ("Ascend310B4", "Mm", "8.1", "8.5"),
        ("Ascend950PR_9599", "BatchMatMul", "9.0.0", "9.1.0"),
        ("Ascend910B4", "BatchMatMul", "9.0.0", "9.1.0"),
        ("Ascend310P3", "BatchMatMul", "8.1", "8.5"),
    ],
)
def test_a_float32_out_is_not_always_wide(open_card, soc, operation, last_rounding, first_wide):
    batch = () if operation == "Mm" else (2,)
    a, b, out = ones((*batch, 1, 2049)), ones((*batch, 2049, 1)), ones((*batch, 1, 1), "f4")
    for version, expected in ((last_rounding, 2048), (first_wide, 2049)):
        card = open_card(version=version, soc=soc)
        assert (card.run(operation, a, b, ..., 0, out=out) == expected).all()


def test_saturation(open_card, a2):
    big = np.array([[60000], [np.nan]], "f2")

    def doubled(card):
        return card.run("Mm", big, 2 * ones((1, 1)), ..., 0, out=ones((2, 1))).ravel()

    np.testing.assert_array_equal(doubled(a2), [np.inf, np.nan])
    a2.aclrtSetDeviceSatMode(0)
    old = open_card(soc="Ascend310P3")
    assert doubled(a2).tolist() == doubled(old).tolist() == [65504, 0]
    with old.refuses(207000):
        old.aclrtSetDeviceSatMode(1)


@pytest.mark.parametrize(("beta", "alpha", "shape"), [(1.0, 1.0, (4,)), (2.0, 3.0, (3, 1))])
def test_addmm_takes_beta_first(a2, beta, alpha, shape):
    bias, a, b = numbers(shape, "f2"), numbers((3, 5), "f2", 1), numbers((5, 4), "f2", 2)
    out = a2.run("Addmm", bias, a, b, beta, alpha, ..., 0, out=ones((3, 4)))
    np.testing.assert_array_equal(out, beta * bias + alpha * wide(a) @ b)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "f2", "f8", "c8"])
def test_cross(a2, dtype):
    a, b = numbers((2, 3, 4), dtype, 0, 20), numbers((1, 3, 1), dtype, 1, 20)
    exact = np.cross(a.real.astype("i8"), b.real.astype("i8"), axis=1).astype(dtype)
    np.testing.assert_array_equal(a2.run("LinalgCross", a, b, -2, ..., out=a * 0), exact)
    with a2.refuses(161002, "size 3"):
        a2.plan("LinalgCross", a, b, 0, a * 0)
    with a2.refuses(161002, "other must be"):
        a2.plan("LinalgCross", a, ones(b.shape, "f4"), 1, a * 0)


def test_the_310p_of_8_1_has_cross_on_the_ai_cpu_only(open_card):
    card, (a, b) = open_card(version="8.1", soc="Ascend310P3"), np.eye(3)[:2]
    assert card.run("LinalgCross", a, b, 0, ..., out=a * 0).tolist() == [0, 0, 1]
    with card.refuses(561103, "binary"):
        card.plan("LinalgCross", ones(3, "f4"), ones(3, "f4"), 0, ones(3, "f4"))


def test_cast(a2):
    x = np.array([257, 259, 1e-3], "f4")
    assert a2.run("Cast", x, 27, ..., out=ones(3, BF16)).tobytes() == x.astype(BF16).tobytes()
