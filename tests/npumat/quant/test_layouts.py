"""The peers' layouts beyond the golden cases: exact words, odd sizes, and refusals."""

import numpy as np
import pytest

import npumat as nm
from tests.npumat.quant.helpers import assert_same, random_floats, scratch_bytes, to_words

Affine = nm.AffineArray


def words(*shape, value=0):
    return np.full(shape, value, np.uint32).view(np.int32)


def halves(*shape, value=1):
    return np.full(shape, value, np.float16)


def test_the_awq_word():
    qweight, qzeros = words(1, 1, value=0x75316420), words(1, 1, value=0x88888888)
    w = Affine.from_awq(qweight, qzeros, halves(1, 8, value=0.5))
    assert nm.matmul(halves(1, 1, value=2), w.T, device="emu").tolist() == [list(range(-8, 0))]


def test_the_compressed_tensors_word():
    w = Affine.from_compressed_tensors(words(1, 1, value=0x888F9870), halves(1, 1), [1, 8])
    assert w.codes.tolist() == [[-8, -1, 0, 1, 7, 0, 0, 0]]


@pytest.mark.parametrize(
    ("version", "word", "zeros"),
    [(1, 0x77777777, [8] * 8), (2, 0x88888888, [8] * 8), (1, 0x7777776F, [0] + [8] * 7)],
)
def test_gptq_zero_points(version, word, zeros):
    w = Affine.from_gptq(words(1, 8), words(1, 1, value=word), halves(1, 8), version=version)
    assert (-w.dequantize()[:, 0]).tolist() == zeros


@pytest.mark.parametrize("shape", [(8, 3), (3, 16, 33), (1040, 1035)])
def test_awq_round_trips_with_experts_and_odd_lengths(shape):
    q = nm.quantize(random_floats(shape), "int4", axis=-1, group_size=3, symmetric=False)
    assert_same(Affine.from_awq(*q.to_awq()).dequantize(), q.dequantize())


@pytest.mark.parametrize("axis", [None, 1])
def test_symmetric_arrays_go_to_awq(axis):
    q = nm.quantize(random_floats((8, 6)), "int4", axis=axis)
    assert np.all(q.to_awq()[1] == words(1, value=0x88888888))
    assert_same(Affine.from_awq(*q.to_awq()).dequantize(), q.dequantize())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_and_compressed_tensors_with_a_short_last_group(bits, shuffled):
    rng, (n, k) = np.random.default_rng(0), (11, 40)
    codes, zeros = rng.integers(0, 2**bits, (n, k)), rng.integers(1, 2**bits, (n, 3))
    scales, groups = random_floats((n, 3)), np.arange(k) // 16
    groups = rng.permutation(groups) if shuffled else groups
    g_idx, expected = groups if shuffled else None, (codes - zeros[:, groups]).astype("f4")
    expected *= scales[:, groups]
    packed, qzeros = to_words(codes, bits), to_words(zeros.T, bits)
    for w in (
        Affine.from_gptq(packed.T, to_words(zeros.T - 1, bits), scales.T, g_idx, bits=bits),
        Affine.from_gptq(packed.T, qzeros, scales.T, groups, version=2, bits=bits),
        Affine.from_compressed_tensors(packed, scales, (n, k), qzeros.T, g_idx, bits=bits),
    ):
        assert_same(w.dequantize(), expected)
        assert (w.group_size, w.group_index is not None) == (16, shuffled)


def test_a_group_size_in_doubt_is_not_guessed():
    tensors = words(120, 8), words(8, 1), halves(8, 8)  # K = 960: groups of 120, or of 128
    with pytest.raises(ValueError, match="pass g_idx or group_size"):
        Affine.from_gptq(*tensors)
    assert Affine.from_gptq(*tensors, group_size=128).group_size == 128


def test_compressed_tensors_per_tensor_and_with_an_unfilled_g_idx():
    packed = to_words(np.array([[8, 9, 10]]))
    w = Affine.from_compressed_tensors(packed, halves(1, value=2), [1, 3], np.int8([1]))
    assert (w.axis, w.dequantize().tolist()) == (None, [[-2, 0, 2]])
    w = Affine.from_compressed_tensors(packed, halves(1, 1), [1, 3], g_idx=[-1] * 3)
    assert w.dequantize().tolist() == [[0, 1, 2]]


def test_importers_take_python_numbers():
    w = Affine.from_awq([[0x75316420]], [[0x88888888]], [[0.5] * 8])
    assert w.dequantize().ravel().tolist() == [n / 2 for n in range(-8, 0)]
    w = Affine.from_gptq([[-1]], [[0x77777777]], [[2]], group_size=-1)
    assert w.dequantize().tolist() == [[14] * 8]
    assert nm.MXArray.from_blocks([[[0x21] * 16]], [[128]]).dequantize().tolist() == [[1, 2] * 16]
    with pytest.raises(ValueError, match="qweight must be in"):
        Affine.from_awq([[2**32]], [[0]], [[0.5] * 8])


@pytest.mark.parametrize("scale", [2, [2], [[2]], [2, 2], [[2], [2]]])
def test_compressed_tensors_scales_for_a_tensor_or_a_channel_in_any_rank(scale):
    zero_point = np.ones(np.shape(scale), np.int8)
    w = Affine.from_compressed_tensors([[0xA9], [0xCB]], scale, (2, 2), zero_point)
    assert w.dequantize().tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize("g_idx", [[0] * 4 + [1] * 4, [1, 0] * 4, [2, 0] * 4])
def test_a_g_idx_that_leaves_groups_unused(g_idx):
    w = Affine.from_gptq([[0x99999999]], [[8]] * 4, [[1], [2], [4], [8]], g_idx, version=2)
    with nm.prepare(w.T, device="emu") as layer:
        assert layer(np.eye(8, dtype=np.float32))[:, 0].tolist() == [2**g for g in g_idx]


def test_importers_copy_and_need_little_scratch():
    blocks, scales = np.full((1, 1, 16), 0x22, np.uint8), np.full((1, 1), 127, np.uint8)
    w = nm.MXArray.from_blocks(blocks, scales)
    blocks[:], scales[:] = 0, 0
    assert np.all(w.dequantize() == 1)
    awq = words(4096, 512), words(32, 512), halves(32, 4096)
    gptq, w = (words(512, 4096), *awq[1:]), Affine.from_awq(*awq)
    for work in (lambda: Affine.from_awq(*awq), lambda: Affine.from_gptq(*gptq), w.to_awq):
        assert scratch_bytes(work) < w.nbytes // 3


AWQ = {"qweight": words(32, 2), "qzeros": words(2, 2), "scales": halves(2, 16)}
GPTQ = AWQ | {"qweight": words(4, 16)}
COMPRESSED = {"packed": words(16, 4), "scale": halves(16, 2), "shape": [16, 32]}
BLOCKS = {"blocks": np.zeros((4, 2, 16), np.uint8), "scales": np.zeros((4, 2), np.uint8)}
IMPORTERS = {
    "awq": (Affine.from_awq, AWQ),
    "gptq": (Affine.from_gptq, GPTQ),
    "compressed": (Affine.from_compressed_tensors, COMPRESSED),
    "blocks": (nm.MXArray.from_blocks, BLOCKS),
}


@pytest.mark.parametrize(
    ("layout", "name", "value", "error"),
    [
        ("awq", "qweight", words(33, 2), ValueError),
        ("awq", "qweight", words(0, 2), ValueError),
        ("awq", "qweight", words(64), ValueError),
        ("awq", "qweight", np.zeros((32, 2), np.int64), TypeError),
        ("awq", "qzeros", words(1, 2), ValueError),
        ("awq", "qzeros", halves(2, 2), TypeError),
        ("awq", "scales", halves(2, 12), ValueError),
        ("awq", "scales", halves(0, 16), ValueError),
        ("awq", "scales", words(2, 16), TypeError),
        ("gptq", "qzeros", words(2, 4), ValueError),
        ("gptq", "scales", halves(2, 8), ValueError),
        ("gptq", "g_idx", [0] * 31, ValueError),
        ("gptq", "g_idx", [0] * 32, ValueError),
        ("gptq", "g_idx", [2] * 32, ValueError),
        ("gptq", "g_idx", [0.0] * 32, TypeError),
        ("gptq", "version", 3, ValueError),
        ("gptq", "bits", 3, ValueError),
        ("compressed", "packed", words(16, 5), ValueError),
        ("compressed", "shape", [16], ValueError),
        ("compressed", "shape", [16, 0], ValueError),
        ("compressed", "scale", halves(2, 16), ValueError),
        ("compressed", "zero_point", words(16, 2), ValueError),
        ("blocks", "blocks", np.zeros((4, 2, 32), np.uint8), ValueError),
        ("blocks", "blocks", np.zeros((4, 2, 16), np.int32), TypeError),
        ("blocks", "scales", np.zeros((4, 1), np.uint8), ValueError),
    ],
)
def test_errors_name_the_tensor(layout, name, value, error):
    importer, sound = IMPORTERS[layout]
    with pytest.raises(error, match=name):
        importer(**sound | {name: value})


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8), {"format": "int8"}, "AWQ holds int4"),
        ((4, 8), {}, "N % 8"),
        ((8, 8), {"group_size": 3}, "K % G"),
        ((8,), {}, "needs a matrix"),
    ],
)
def test_what_awq_cannot_hold_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        nm.quantize(np.ones(shape), **{"format": "int4", "axis": -1} | options).to_awq()
