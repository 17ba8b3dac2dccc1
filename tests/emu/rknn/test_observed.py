"""Replays what Rockchip's librknnrt 2.3.2 was seen to do. Where it crashed, we report misuse."""

import hashlib

import numpy as np
import pytest

from tests.emu.rknn.api import INT4, NATIVE, Matmul, packed, virtual
from tests.rknn_observed import hashed_bytes, observed

B_TYPES = dict.fromkeys((1, 4), 1) | dict.fromkeys((2, 3, 5, 6, 9), 2)


def assert_crash(runtime, status, case):
    assert status < 0, case
    assert runtime.misuse, case


def replay_create(case):
    runtime = virtual(case["soc"])
    matmul = Matmul(runtime, **case["info"])
    crash = case.get("crash", {}).get("during")
    if crash == "create":
        return assert_crash(runtime, matmul.status, case)
    assert matmul.status == case["ret"], case
    if matmul.status:
        assert not runtime.misuse, case
        assert runtime.live() == ({"context": 1} if matmul.status == -12 else {}), case
        return None
    assert matmul.described() == {role: case[role] for role in "ABC"}, case
    if crash == "set_io_mem B":
        assert matmul.bind("A") == 0, case
        assert_crash(runtime, matmul.bind("B"), case)
    elif "set_io_mem" in case:
        assert [matmul.bind(role) for role in "ABC"] == case["set_io_mem"], case
        assert matmul.run() == case.get("run", 0), case
    if crash == "set_quant_params":
        assert_crash(runtime, matmul.set_scales([0.5]), case)
    return matmul.close()


@pytest.mark.parametrize("name", ["create", "create_random"])
@pytest.mark.slow
def test_create(name):
    cases = observed(name)
    assert len(cases) > 1000
    for case in cases:
        replay_create(case)


def calls(name):
    cases = [case for case in observed("calls") if case["call"] == name]
    assert cases
    return cases


def test_set_quant_params():
    for case in calls("set_quant_params"):
        runtime = virtual(case["soc"])
        matmul = Matmul(runtime, **case["info"])
        status = matmul.set_scales([0.5] * case["scale_len"], case["name"], case["zp"])
        if "crash" in case:
            assert_crash(runtime, status, case)
        else:
            assert status == case["ret"], case
            changed = runtime._contexts[matmul.ctx].scales.table.any()
            assert changed == case["device_memory_changed"], case
        matmul.close()


def test_set_core_mask():
    for case in calls("set_core_mask"):
        runtime = virtual(case["soc"])
        matmul = Matmul(runtime).load()
        assert runtime.lib.rknn_matmul_set_core_mask(matmul.ctx, case["mask"]) == case["ret"], case
        assert matmul.run() == case["run"], case
        runs = [runtime.counters[f"core{core}"] for core in range(3)]
        expected = {None: [0, 0, 0], 0: [1, 0, 0], 1: [1, 0, 0], 2: [0, 1, 0], 4: [0, 0, 1]}
        assert runs == expected[case["submitted_core_mask"]], case
        matmul.close()


def test_dynamic_shapes():
    for case in calls("create_dynamic_shape"):
        matmul = Matmul(virtual(case["soc"]), case["shapes"], **case["info"])
        assert matmul.status == case["ret"], case
        if matmul.status == 0:
            for matmul.index, attrs in enumerate(case["io_attrs"]):
                assert matmul.described() == attrs, case
            for shape, status in case["set_dynamic_shape"]:
                assert matmul.select(shape) == status, case
            matmul.close()


def replay_layout(case):
    runtime, k, n = virtual(case["soc"]), case["K"], case["N"]
    ffi, b_type = runtime.ffi, B_TYPES.get(case["type"], INT4)
    fields = {name: case[name] for name in ("type", "B_layout", "B_quant_type", "group_size")}
    source = hashed_bytes(k * n * (2 if b_type == 1 else 1), case["seed"])
    if b_type == INT4:
        source = ((source & 15).astype(np.int8) - 8).view(np.uint8)
    if case["via"] == "convert":
        output = np.zeros(case.get("output_bytes", source.size), np.uint8)
        status = runtime.lib.rknn_B_normal_layout_to_native_layout(
            ffi.from_buffer(source),
            ffi.from_buffer(output),
            k,
            n,
            ffi.new("rknn_matmul_info *", fields),
        )
    else:
        source = packed(source.view(np.int8), INT4) if b_type == INT4 else source
        matmul, output = Matmul(runtime, (4, k, n), AC_layout=NATIVE, **fields), None
        if (status := matmul.status) == 0:
            matmul.view(matmul.mem("B"))[:] = source
            status = matmul.bind("B")
            output = runtime._contexts[matmul.ctx].converted
            matmul.close()
    if "crash" in case:
        assert_crash(runtime, status, case)
    else:
        assert status == case["ret"], case
    if "output_sha256" in case:
        assert hashlib.sha256(source).hexdigest() == case["input_sha256"], case
        assert hashlib.sha256(output).hexdigest() == case["output_sha256"], case
    elif status == 0:
        assert output is None, case


def test_layouts():
    cases = observed("layouts")
    assert len(cases) > 200
    for case in cases:
        replay_layout(case)
