"""The chip table, the layouts and the refusals, against what the real library did."""

import hashlib

import numpy as np
import pytest

from npumat import UnsupportedError
from rknpu._calls import NATIVE, Info, Shape
from rknpu._chips import CHIPS, KNOWN_RUNTIME, TYPES
from rknpu._objects.layouts import stored_b
from rknpu._objects.rules import check_info
from tests.rknn_observed import hashed_bytes, observed


def recorded_input(case):
    element, shape = TYPES[case["type"]].b, (case["K"], case["N"])
    count = shape[0] * shape[1] * (2 if element == "float16" else 1)
    raw = hashed_bytes(count, case["seed"])
    if element == "float16":
        return raw.view(np.float16).reshape(shape)
    return ((raw & 15) - 8 if element == "int4" else raw).view(np.int8).reshape(shape)


def is_a_sound_conversion(case):
    """Binding a normal B of type 5 contradicts the tiles that the library itself reports."""
    bound = case["via"] == "set_io_mem"
    contradictory = bound and (case["type"] == 5 or case["B_layout"] != 0)
    return case.get("output_sha256") and case["native_tile"] and not contradictory


@pytest.mark.parametrize("chip", ["rk3588", "rk3576", "rk3562", "rk3566"])
def test_native_b_is_the_librarys(chip):
    cases = [c for c in observed("layouts") if c["soc"] == chip and is_a_sound_conversion(c)]
    assert len(cases) > 20
    for case in cases:
        info = Info(case["type"], (), NATIVE, NATIVE, case["B_quant_type"], case["group_size"])
        packed = stored_b(recorded_input(case), info, CHIPS[chip])
        assert hashlib.sha256(packed).hexdigest() == case["output_sha256"], case


def accepted(case):
    given = case["info"]
    shape = Shape(given["M"], given["K"], given["N"])
    options = [given[name] for name in ("B_layout", "AC_layout", "B_quant_type", "group_size")]
    if case["soc"] not in CHIPS or given["type"] not in TYPES or min(shape) < 1:
        return None
    if options[0] not in (0, 1, 2) or options[1] not in (0, 1) or options[2] not in (0, 2, 4):
        return None
    info = Info(given["type"], (shape,), *options)
    try:
        check_info(info, CHIPS[case["soc"]], KNOWN_RUNTIME)
    except (ValueError, UnsupportedError):
        return None
    return info


def test_whatever_the_rules_accept_worked():
    passed = [(case, info) for case in observed("create") if (info := accepted(case))]
    assert {(case["soc"], info.type) for case, info in passed} == {
        (name, code) for name, chip in CHIPS.items() for code in chip.tiles if name != "rk3568"
    }
    for case, info in passed:
        assert (case["ret"], case.get("crash"), case.get("run", 0)) == (0, None, 0), case
        assert TYPES[info.type].sizes(*info.shapes[0]) == {x: case[x]["size"] for x in "ABC"}
        if info.b_layout == NATIVE:
            assert tuple(case["B"]["dims"][2:]) == CHIPS[case["soc"]].tiles[info.type]
