"""The test suite's options and settings.

They stand at the root because pytest takes `emu` in `--device emu` for a folder of tests until
it has read them, and then looks only in that folder and above it.
"""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import emu

pytest_plugins = ["npumat._pytest", "pytester"]

#: Without --full: the CPU, and one chip of each vendor.
_FEW_DEVICES = ["emu", "emu:rk3588", "emu:bmg", "emu:ascend910b4"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        dest="npumat_devices",
        metavar="NAME[,NAME]",
        help="the devices to test; by default emu and one emulated chip of each vendor",
    )
    parser.addoption(
        "--full",
        action="store_true",
        help="every emulated chip, the slow tests, and those that download a model",
    )
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="as --full, with a fault at every C call of a cold start, and more series of changes",
    )


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    option = config.option
    option.full |= option.exhaustive
    every = ["emu", *(f"emu:{chip}" for chip in emu.CHIPS)]
    option.npumat_devices = option.npumat_devices or (every if option.full else _FEW_DEVICES)
    if not (option.full or option.markexpr):
        os.environ["HF_HUB_OFFLINE"] = "1"  # even for a test that lacks its marker


def pytest_collection_modifyitems(config, items):
    """Tests that were picked by their markers, with -m, all run."""
    if config.option.full or config.option.markexpr:
        return
    for item in items:
        if item.get_closest_marker("model") or item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="it runs with --full"))


@pytest.fixture
def device(npumat_device):
    return npumat_device
