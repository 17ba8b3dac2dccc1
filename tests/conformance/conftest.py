import pytest

import npumat as nm
from tests.conformance.table import must_run


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    """Most tests take float16 products for granted. The table has devices that have none."""
    outcome = yield
    error = outcome.excinfo and outcome.excinfo[1]
    errors = getattr(error, "exceptions", [error])  # Hypothesis may raise a group
    refused = all(isinstance(each, nm.UnsupportedError) for each in errors)
    device = item.funcargs.get("device")
    if (
        refused
        and device
        and item.path.stem not in ("test_cross_and_diag", "test_fast")
        and not must_run(device, "float16")
    ):
        outcome.force_exception(pytest.skip.Exception(str(errors[0])))
