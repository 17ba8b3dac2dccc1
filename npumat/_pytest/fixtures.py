"""The fixtures `npumat_device` and `npumat_default_device`, and which device each test gets."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import pytest

from npumat._pytest.requirements import skip_unless_fit

if TYPE_CHECKING:
    from npumat import Device

OWN, DEFAULT = "npumat_device", "npumat_default_device"
#: The names that the option, the environment or the ini file chose.
CHOSEN = pytest.StashKey[list[str]]()
#: Whether a test's call passed.
PASSED = pytest.StashKey[bool]()


def uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def chosen_for(item: pytest.Item, fixture: str) -> str:
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return str(given.get(fixture) or given.get(DEFAULT) or _for_one_run(item.config))


def _for_one_run(config: pytest.Config) -> str:
    """For unittest classes and doctests, which have no parameters: a chip, if one was chosen."""
    return min(config.stash[CHOSEN], key=lambda name: name in ("emu", "cpu"))


def _refuse_late_request(fixture: str) -> NoReturn:
    remedy = "name it among the test's arguments, or in pytest.mark.usefixtures"
    pytest.fail(f"{fixture} was requested too late to run the test on each device: {remedy}", False)


@pytest.fixture
def npumat_device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """Each chosen device in turn, newly opened. A test that leaks or misuses a handle fails."""
    from npumat._devices.leaks import watching
    from npumat._devices.registry import open_new

    has_default = uses(request.node, DEFAULT)
    if not (hasattr(request, "param") or has_default):
        _refuse_late_request(OWN)
    with _absence_as_failure():
        device = open_new(resolved(getattr(request, "param", chosen_for(request.node, OWN))), {})
    # Models may be cached on the default device.
    with device, watching(device._connection if has_default else None) as leaks:
        skip_unless_fit(request.node, device)
        yield device
        # A failed test's traceback keeps its objects alive, which is no leak.
        if request.node.stash.get(PASSED, False) and (problems := leaks() + _report(device)):
            pytest.fail(f"on {device}: " + "; ".join(problems), pytrace=False)


@pytest.fixture(scope="session")
def npumat_default_device() -> Device:
    """Each chosen device in turn, as the default for all code, threads and child processes."""
    import npumat
    from npumat._devices import names

    if names.imposed_device is None:
        _refuse_late_request(DEFAULT)
    with _absence_as_failure():
        # Each side of a `|` must be there, or the other would pass in its place.
        first, *_ = map(npumat.device, names.imposed_device.split("|"))
    return first


@contextmanager
def imposing(name: str) -> Iterator[None]:
    """Make `name` the default. The fixture cannot: it also lasts through tests that lack it."""
    from npumat._devices import names

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUMAT_DEVICE", name)
        patch.setattr(names, "imposed_device", name)
        yield


def resolved(name: str) -> str:
    """The one device that stands for `name`: of several, the first that is present."""
    from npumat._devices.names import parse
    from npumat._devices.registry import device

    choice = parse(name)
    return str(choice[0] if len(choice) == 1 else device(name))


@contextmanager
def _absence_as_failure() -> Iterator[None]:
    import npumat

    try:
        yield
    except (npumat.UnavailableError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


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
