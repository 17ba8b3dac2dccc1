"""The pytest plugin. It imports nothing of npumat's until a test asks for a device."""

from __future__ import annotations

import gc
import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from npumat import Device

_DEFAULT = ["emu", "emu:rk3588"]
_HELP = "devices that the npumat_device fixture runs each test on"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("npumat").addoption(
        "--npumat-device",
        action="append",
        dest="npumat_devices",
        metavar="NAME[,NAME]",
        help=f"{_HELP}; may be repeated",
    )
    parser.addini("npumat_devices", _HELP, type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "npumat_requires(hardware=False, dtypes=None, strategy='auto'): skip unless the device is "
        "real hardware, and multiplies the pair of dtypes with that strategy",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "npumat_device" not in metafunc.fixturenames:
        return
    for marker in metafunc.definition.iter_markers("parametrize"):
        if "npumat_device" in str(marker.args[:1] or marker.kwargs.get("argnames")):
            return  # the test names its own devices
    config = metafunc.config
    given = config.getoption("npumat_devices") or os.environ.get("NPUMAT_DEVICE", "").split()
    text = ",".join(given or config.getini("npumat_devices") or _DEFAULT)
    names = dict.fromkeys(filter(None, map(str.strip, text.split(","))))
    metafunc.parametrize("npumat_device", list(names), indirect=True)


@pytest.fixture
def npumat_device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """Each chosen device in turn, newly opened. A test that leaks or misuses a handle fails."""
    import npumat
    from npumat._devices.leaks import watching
    from npumat._devices.registry import open_new

    try:
        device = open_new(_resolved(request.param), {})
    except (npumat.UnavailableError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with device, watching() as leaks:
        _skip_unless_fit(request.node, device)
        yield device
        passed = getattr(request.node, "_npumat_passed", False)
        if passed and (problems := leaks() + _report(device)):
            pytest.fail(f"on {device}: " + "; ".join(problems), pytrace=False)


def _resolved(name: str) -> str:
    from npumat._devices.names import parse
    from npumat._devices.registry import device

    choice = parse(name)
    return str(choice[0] if len(choice) == 1 else device(name))


def pytest_runtest_setup(item: pytest.Item) -> None:
    uses_fixture = "npumat_device" in getattr(item, "fixturenames", ())
    if not uses_fixture and item.get_closest_marker("npumat_requires"):
        import npumat

        try:
            _skip_unless_fit(item, npumat.device())
        except npumat.UnavailableError as error:
            pytest.skip(str(error))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    # A failed test's traceback keeps its objects alive, which is no leak.
    vars(item)["_npumat_passed"] = outcome.excinfo is None


def _skip_unless_fit(item: pytest.Item, device: Device) -> None:
    for marker in item.iter_markers("npumat_requires"):
        if lack := _lack(device, *marker.args, **marker.kwargs):
            pytest.skip(f"{device} {lack}")


def _lack(
    device: Device,
    *,
    hardware: bool = False,
    dtypes: tuple[Any, Any] | None = None,
    strategy: str = "auto",
) -> str | None:
    if hardware and device.emulated:
        return "is not hardware"
    if dtypes is None and strategy == "auto":
        return None
    a, b = dtypes or ("float16", "float16")
    if device.supports(a, b, strategy=strategy):
        return None
    names = (getattr(dtype, "__name__", dtype) for dtype in (a, b))
    return f'cannot multiply {" x ".join(map(str, names))} with strategy="{strategy}"'


def _report(device: Device) -> list[str]:
    """Close the device, and give its virtual runtime's account of misuse and of what is left."""
    import emu

    device.close()
    if not device.name.startswith("emu:"):
        return []
    runtime = emu.runtime_of(device)
    if runtime.live():
        gc.collect()
    return runtime.report()
