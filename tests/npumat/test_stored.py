"""What the first release stored (tests/data/format-1) still opens, and new pickles will too."""

import pickle
import pickletools

import numpy as np
import pytest

import npumat as nm
from tests.support import DATA

FOLDER = DATA / "format-1"
PICKLES = pickle.loads((FOLDER / "objects.pickle").read_bytes())
with np.load(FOLDER / "answers.npz") as file:
    ANSWERS = dict(file)
HALF = np.ones((2, 2), np.float16)


def assert_answers(name, value):
    expected = ANSWERS[name]
    if callable(value):
        found = value(ANSWERS["x"], *[[1, 0, 1]] * ("experts" in name))
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)
    else:
        values = value.dequantize() if hasattr(value, "dequantize") else value
        np.testing.assert_array_equal(values.astype(np.float64), expected)


def our_modules(data):
    """The modules of ours that a pickle names."""
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    return {word for word in words if word.partition(".")[0] == "npumat"}


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens_and_is_written_again_with_public_names(name):
    value = pickle.loads(PICKLES[name])
    assert_answers(name, value)
    again = pickle.dumps(value)
    assert our_modules(again) <= {"npumat"}
    assert_answers(name, pickle.loads(again))


def test_saved_weights_open():
    weights = dict(nm.load(FOLDER / "saved.safetensors"))
    assert len(weights) == 13
    for name, value in weights.items():
        assert_answers(name, value)


def test_prepared_weights_give_their_exact_numbers():
    layer, quantised, experts = pickle.loads((FOLDER / "prepared.pickle").read_bytes())
    with layer, quantised, experts:
        assert (layer.device, layer(np.int8([[1, 1]])).tolist()) == ("emu:rk3588", [[14, 26]])
        assert quantised(np.float32([1, 1])).tolist() == [127, 254]
        assert experts(HALF, [1, 0]).tolist() == [[7], [3]]


def test_a_device_and_a_plan_open_from_their_private_paths():
    data = (FOLDER / "device_and_plan.pickle").read_bytes()
    assert our_modules(data) == {"npumat._registry", "npumat._matmul"}
    device, plan = pickle.loads(data)
    with device:
        assert (device.name, plan.device, list(plan.skipped)) == ("emu:rk3588", "emu", [device])
        assert our_modules(pickle.dumps([device, plan])) == {"npumat"}
