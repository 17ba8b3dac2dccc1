"""The pytest plugin's options and hooks. It loads none of the engine until a test has a device."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any

import pytest

import npumat
from npumat._pytest import fixtures
from npumat._pytest.fixtures import CHOSEN, DEFAULT, OWN, PASSED, chosen_for, uses
from npumat._pytest.fixtures import npumat_default_device as npumat_default_device
from npumat._pytest.fixtures import npumat_device as npumat_device
from npumat._pytest.requirements import skip_unless_fit
from npumat._pytest.tally import Row, Tally, describe

_USUAL_DEVICES = ["emu", "emu:rk3588"]
_HELP = f"devices that the fixtures {OWN} and {DEFAULT} run each test on"
_REACHES = "npumat_reaches_device"
_MARKERS = (
    "npumat_requires(hardware=False, dtypes=None, strategy='auto'): skip unless the device is "
    "real hardware, and multiplies the pair of dtypes with that strategy",
    f"{_REACHES}: fail unless some product of the test runs on its device",
)
#: That of the test in progress, if it has a device.
_TALLY = pytest.StashKey[Tally]()
#: The fixtures of wider scope that multiplied, with their requests and the default device then.
_COMPUTED = pytest.StashKey[dict[Any, tuple[Any, str]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npumat")
    group.addoption(
        "--npumat-device",
        action="append",
        dest="npumat_devices",
        metavar="NAME[,NAME]",
        help=f"{_HELP}; may be repeated",
    )
    group.addoption(
        "--npumat-summary",
        action="store_true",
        help="at the end, say where the products ran, why not on the device, and the modelled time",
    )
    parser.addini("npumat_devices", _HELP, type="args")
    parser.addini(DEFAULT, f"give every test the fixture {DEFAULT}", type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[_COMPUTED] = {}
    if config.getini(DEFAULT):
        config.addinivalue_line("usefixtures", DEFAULT)
    if config.getoption("npumat_summary"):
        config.pluginmanager.register(_Summary())


def pytest_collection(session: pytest.Session) -> None:
    _choose(session.config)


def _choose(config: pytest.Config) -> list[str]:
    given = config.getoption("npumat_devices") or os.environ.get("NPUMAT_DEVICE", "").split()
    text = ",".join(given or config.getini("npumat_devices"))
    names = list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) or _USUAL_DEVICES
    config.stash[CHOSEN] = names
    return names


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that has both fixtures runs once for each device, which both then give."""
    fixture = next((name for name in (DEFAULT, OWN) if name in metafunc.fixturenames), None)
    if fixture is None:
        return
    for marker in metafunc.definition.iter_markers("parametrize"):
        if fixture in str(marker.args[:1] or marker.kwargs.get("argnames")):
            return  # the test names its own devices
    metafunc.parametrize(fixture, _choose(metafunc.config), indirect=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Around a test and the fixtures that it sets up, of any scope."""
    with ExitStack() as stack:
        if uses(item, DEFAULT):
            stack.enter_context(fixtures.imposing(chosen_for(item, DEFAULT)))
        wanted = item.config.getoption("npumat_summary") or item.get_closest_marker(_REACHES)
        if uses(item, DEFAULT) or (uses(item, OWN) and wanted):
            _start_tally(item, stack)
        yield


def _start_tally(item: pytest.Item, stack: ExitStack) -> None:
    from npumat._engine.observation import observers

    with suppress(npumat.UnavailableError, ValueError):  # which the fixture will report
        name = fixtures.resolved(chosen_for(item, OWN))
        stash = item.config.stash
        stash[_TALLY] = tally = Tally(name, timed=item.config.getoption("npumat_summary"))
        stack.callback(stash.__delitem__, _TALLY)
        observers.append(tally)
        stack.callback(observers.remove, tally)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(_REACHES) and not (uses(item, OWN) or uses(item, DEFAULT)):
        remedy = f"use the fixture {DEFAULT}, or set the ini option of that name"
        pytest.fail(f"{_REACHES} needs a device: {remedy}", pytrace=False)
    if uses(item, DEFAULT):
        _end_fixtures_of_other_devices(item)
    if item.get_closest_marker("npumat_requires") and not uses(item, OWN):
        if not uses(item, DEFAULT):
            try:
                skip_unless_fit(item, npumat.device())
            except npumat.UnavailableError as error:
                pytest.skip(str(error))
        elif _TALLY in item.config.stash:  # else the name is wrong, which the fixture will report
            with suppress(npumat.UnavailableError):  # and so it will this
                skip_unless_fit(item, npumat.device())


def _end_fixtures_of_other_devices(item: pytest.Item) -> None:
    """So that no result stands for another device's. pytest ends only those that ask for it."""
    computed = item.config.stash[_COMPUTED]
    for fixture, (request, name) in list(computed.items()):
        if name != chosen_for(item, DEFAULT):
            del computed[fixture]
            fixture.finish(request)


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(
    fixturedef: Any, request: pytest.FixtureRequest
) -> Generator[None, Any, None]:
    """What a fixture of wider scope multiplies is not the work of the first test to use it."""
    tally = request.config.stash.get(_TALLY, None)
    if tally is None or request.scope == "function":
        yield
        return
    from npumat._devices import names

    reached, before = tally.reached, tally.products
    outcome = yield
    tally.reached = reached
    refused = outcome.excinfo and isinstance(outcome.excinfo[1], npumat.Error)
    if names.imposed_device and (tally.products > before or refused):
        request.config.stash[_COMPUTED][fixturedef] = request, names.imposed_device


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """This comes after pytest's own, and so only if the test has passed."""
    tally = item.config.stash.get(_TALLY, None)
    if tally is not None and not tally.reached and item.get_closest_marker(_REACHES):
        elsewhere = [*describe(tally.rows())][1:]
        pytest.fail("\n".join([f"no product reached {tally.name}", *elsewhere]), pytrace=False)
    item.stash[PASSED] = True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    """The counts travel with the report, as plain lists, so that xdist's workers can send them."""
    outcome = yield
    tally = item.config.stash.get(_TALLY, None)
    if tally is not None and call.when == "teardown":
        outcome.get_result().npumat_rows = list(map(list, tally.rows()))


class _Summary:
    def __init__(self) -> None:
        self._rows: list[Row] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rows += map(Row._make, getattr(report, "npumat_rows", ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("npumat")
        for line in [*describe(self._rows)] or [f"No test got a device from {DEFAULT} or {OWN}."]:
            terminalreporter.line(line)
