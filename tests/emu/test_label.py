"""A device is emulated if its library is, however it was opened."""

import pytest

import emu
import npumat as nm


@pytest.mark.parametrize(
    ("name", "chip"), [("rknpu", "rk3588"), ("levelzero", "bmg"), ("ascend", "ascend910b4")]
)
@pytest.mark.parametrize("emulated", [True, False])
def test_a_vendor_takes_the_label_from_its_library(name, chip, emulated):
    runtime = emu.runtime(chip)
    assert runtime.lib.emulated
    runtime.lib.emulated = emulated
    with nm.device(name, library=runtime.lib) as device:
        assert device.emulated is emulated
