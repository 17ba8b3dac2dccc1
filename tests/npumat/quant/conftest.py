import pytest

from npumat import _kernels


@pytest.fixture(autouse=True, scope="module", params=sorted({"numpy", _kernels.describe()}))
def kernels(request):
    """Every test here runs on the NumPy twins, and on the C kernels."""
    with _kernels.forced(request.param):
        yield
