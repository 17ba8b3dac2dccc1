import pytest

from tests.npumat.kernels.conftest import isa  # noqa: F401
from tests.rknpu.board import Board


def pytest_generate_tests(metafunc):
    """`board` is each chosen Rockchip device; `rk3588` is the chosen ones that may be that chip."""
    chosen = ",".join(metafunc.config.option.npumat_devices).split(",")
    for fixture, prefixes in ("board", ("rknpu", "emu:rk")), ("rk3588", ("rknpu", "emu:rk3588")):
        if fixture in metafunc.fixturenames:
            names = [name for name in chosen if name.startswith(prefixes)]
            metafunc.parametrize(fixture, names, indirect=True)


@pytest.fixture
def board(request):
    with Board(request.param) as opened:
        yield opened


@pytest.fixture
def rk3588(request):
    with Board(request.param) as opened:
        with opened.npu() as npu:
            if npu.chip != "rk3588":
                pytest.skip(f"this is an {npu.chip}")
        yield opened
