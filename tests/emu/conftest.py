from tests.kernels.conftest import isa  # noqa: F401
