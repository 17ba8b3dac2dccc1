"""The fixtures `npumat_device` and `npumat_default_device`, and which device each test gets."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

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
    """What a fixture is given. Tests without parameters, as unittest's are, get the first."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return str(given.get(fixture) or given.get(DEFAULT) or item.config.stash[CHOSEN][0])


@pytest.fixture
def npumat_device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """Each chosen device in turn, newly opened. A test that leaks or misuses a handle fails."""
    from npumat._devices.leaks import watching
    from npumat._devices.registry import open_new

    with _absence_as_failure():
        device = open_new(resolved(getattr(request, "param", chosen_for(request.node, OWN))), {})
    with device, watching() as leaks:
        skip_unless_fit(request.node, device)
        yield device
        # A failed test's traceback keeps its objects alive, which is no leak.
        if request.node.stash.get(PASSED, False) and (problems := leaks() + _report(device)):
            pytest.fail(f"on {device}: " + "; ".join(problems), pytrace=False)


@pytest.fixture(scope="session")
def npumat_default_device(request: pytest.FixtureRequest) -> Device:
    """Each chosen device in turn, as the default for all code, threads and child processes."""
    import npumat

    with _absence_as_failure():
        return npumat.device(getattr(request, "param", request.config.stash[CHOSEN][0]))


@contextmanager
def imposing(name: str) -> Iterator[None]:
    """Make `name` the default. The fixture cannot: it also lasts through tests that lack it."""
    from npumat._engine import observation

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUMAT_DEVICE", name)
        patch.setattr(observation, "imposed_device", name)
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
