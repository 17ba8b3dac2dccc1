import pytest

from npumat import _kernels


@pytest.fixture(params=_kernels.instruction_sets())
def isa(request):
    """Runs a test on the NumPy twins, and on each instruction set of this CPU."""
    with _kernels.forced(request.param):
        yield request.param
