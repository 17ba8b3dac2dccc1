"""The test suite's options and settings.

They stand at the root because pytest takes `emu` in `--device emu` for a folder of tests until
it has read them, and then looks only in that folder and above it.
"""

import signal

import pytest
from hypothesis import HealthCheck, settings

import emu

pytest_plugins = ["npumat._pytest", "pytester"]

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
        help="the devices to test; by default emu and every emulated chip",
    )
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="a fault at every C call of a cold start, and more series of changes",
    )


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    if not config.option.npumat_devices:
        config.option.npumat_devices = ["emu", *(f"emu:{chip}" for chip in emu.CHIPS)]


@pytest.fixture
def device(npumat_device):
    return npumat_device
