from tests.npumat.kernels.conftest import isa  # noqa: F401
