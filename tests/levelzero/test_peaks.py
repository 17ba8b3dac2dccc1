"""Xe-cores and theoretical peaks: recorded drivers, given the sizes and clocks of real products."""

import pytest

from tests.levelzero.test_capabilities import CASES, replay


def product(case, units, clock, **changes):
    sizes = {"properties": {"coreClockRate": clock}, "eu_count": {"numTotalEUs": units}}
    return replay(case, **sizes, **changes)[0]


def peaks(record):
    return {peak.type: peak for peak in record.theoretical_peaks}


# The TFLOPS are those of benchmarks/gpu_info.json in Intel's XPU backend for Triton. The recordings
# keep their slices and sub-slices, so two of these are parts with Xe-cores fused off.
@pytest.mark.parametrize(
    ("case", "units", "clock", "cores", "tflops"),
    [
        pytest.param("bmg-g21", 160, 2850, 20, 116.74, id="Arc B580"),
        pytest.param("bmg-g21", 144, 2800, 18, 103.22, id="Arc B570"),
        pytest.param("pvc", 448, 1550, 56, 355.53, id="Max 1100"),
        pytest.param("pvc", 512, 1600, 64, 419.43, id="one tile of a Max 1550"),
    ],
)
def test_peaks_agree_with_intels_figures(case, units, clock, cores, tflops):
    record = product(case, units, clock)
    assert (record.clock_mhz, record.execution_units, record.xe_cores) == (clock, units, cores)
    for kind in ("float16", "bfloat16"):
        assert round(peaks(record)[kind].ops_per_second / 1e12, 2) == tflops


@pytest.mark.parametrize(
    ("case", "path", "per_core"),
    [
        ("acm-g10", "dpas", {"int4": 8192, "int8": 4096, "float16": 2048, "float32": 256}),
        ("arl-h", "dpas", {"int8": 4096, "float64": 8}),
        ("mtl-h", "dp4a", {"int8": 1024, "float16": 512}),
        ("pvc", "dpas", {"int8": 8192, "tf32": 2048, "float32": 256, "float64": 256}),
        ("ptl-h", "dpas", {"int8": 4096, "tf32": 1024, "float32": 256}),
    ],
)
def test_operations_per_clock_of_an_xe_core(case, path, per_core):
    (record,) = replay(case)
    found = peaks(record)
    assert {kind: found[kind].ops_per_clock / record.xe_cores for kind in per_core} == per_core
    assert found["int8"].path == path


@pytest.mark.parametrize("case", CASES)
def test_every_recording_gives_figures_that_are_right_or_unknown(case):
    record = replay(case)[0]
    assert record.clock_mhz is None  # a simulated device says 0
    if "@" in case:  # an old driver, whose unit counts may be wrong
        assert record.xe_cores is record.theoretical_peaks is None
        return
    whole = CASES[case]["drivers"][0]["devices"][0]["properties"]  # nothing is fused off
    cores = whole["numSlices"] * whole["numSubslicesPerSlice"]
    assert record.xe_cores == (cores if record.ip_version >= (12, 55) else None)
    assert (record.theoretical_peaks is None) == (record.ip_version >= (30, 2))
    for peak in record.theoretical_peaks or ():
        assert peak.ops_per_second is None
        assert peak.path == (record.can_multiply(peak.type).path or "vector")
        assert peak.type != "float64" or record.fp64


def test_units_that_make_no_whole_xe_cores_leave_them_unknown():
    assert product("bmg-g21", 20, 2850).xe_cores is None


@pytest.mark.parametrize(
    "changes",
    [
        {"eu_count": None},
        {"eu_count": {"numTotalEUs": 0}},
        {"ip_version": {"ipVersion": 20 << 22 | 3 << 14}},
        {"properties": {"vendorId": 0x1234}},
    ],
)
def test_nothing_is_guessed_without_the_unit_count_or_the_generation(changes):
    (record,) = replay("bmg-g21", **changes)
    assert (record.execution_units, record.xe_cores, record.theoretical_peaks) == (160, None, None)


def test_what_the_driver_denies_has_no_peak():
    record = product("arl-h", 128, 2350, intel_module_dp={"flags": 1}, module={"flags": 8})
    paths = {kind: peak.path for kind, peak in peaks(record).items()}
    assert paths == {"int8": "dp4a", "float32": "vector"}


def test_the_first_ponte_vecchio_has_float64_at_half_rate():
    found = peaks(product("pvc", 512, 1600, ip_version={"ipVersion": 12 << 22 | 60 << 14 | 1}))
    assert found["float32"].ops_per_clock == 2 * found["float64"].ops_per_clock
