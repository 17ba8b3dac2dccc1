"""The Xe-core count and the theoretical peaks of a GPU, from its generation and its size.

Rates are operations per clock of one execution unit (EU), and a multiply-add is two. They are those
behind OpenVINO's DEVICE_GOPS (src/plugins/intel_gpu/src/runtime/device.cpp), which counts an EU of
Xe2 or Xe3 as two. A generation that is not listed there has no peaks here.

The float16 peaks of the Arc B570 and B580, and of the Max 1100 and 1550 (one tile), equal those in
benchmarks/gpu_info.json of Intel's XPU backend for Triton.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from levelzero._probe import chips
from levelzero._records import DeviceInfo, IpVersion, Peak

_PUBLISHED = "OpenVINO's table of operations per clock"
_DERIVED = "the float16 rate and the DPAS shapes of Intel's vISA manual"


class _Rates(NamedTuple):
    """0 stands for a rate that the table does not give."""

    float64: float
    float32: int
    float16: int
    dp4a: int = 0
    dpas_float16: int = 0


_BEFORE_XE = _Rates(0, 16, 32)
_XE_LP = _Rates(0, 16, 32, dp4a=64)
_XE_HPG = _Rates(0, 16, 32, dpas_float16=128)
_XE_HPC = _Rates(32, 32, 64, dpas_float16=512)
_XE_LPG = _Rates(0.5, 16, 32, dp4a=64)
_XE2 = _Rates(2, 32, 64, dpas_float16=256)

_RATES = {
    **{(12, release): _XE_LP for release in (0, 1, 2, 3, 4, 10)},
    **{(12, release): _XE_HPG for release in (55, 56, 57)},
    (12, 60): _XE_HPC,
    (12, 61): _XE_HPC._replace(dpas_float16=0),
    (12, 70): _XE_LPG,
    (12, 71): _XE_LPG,
    (12, 74): _XE_LPG._replace(dpas_float16=128),
    **dict.fromkeys([(20, 1), (20, 2), (20, 4), (30, 0), (30, 1)], _XE2),
}
# Intel's compiler gives a DPAS the same time for any type; a narrower type sums more terms in it.
_DPAS_VERSUS_FLOAT16 = {"int4": 4, "int8": 2, "float16": 1, "bfloat16": 1, "tf32": 0.5}


def count_xe_cores(ip: IpVersion | None, units: int) -> int | None:
    """The Xe-cores that `units` enabled EUs make. GPUs before Alchemist have no such block."""
    if ip is None or chips.generation(ip) is None or ip < (12, 55):
        return None
    per_core = 8 if ip.architecture > 12 or ip.release in (60, 61) else 16
    cores, left_over = divmod(units, per_core)
    return None if left_over else cores


def theoretical_peaks(gpu: DeviceInfo, units: int) -> tuple[Peak, ...] | None:
    """For each type that `gpu` has a rate for, the peak of `units` EUs on the fastest path."""
    rates = _rates(gpu.ip_version)
    if rates is None:
        return None
    peaks: dict[str, Peak] = {}
    for kind, path, rate, source in _offered(gpu, rates):
        if rate and kind not in peaks:
            per_clock = int(rate * units)
            per_second = per_clock * gpu.clock_mhz * 1e6 if gpu.clock_mhz else None
            peaks[kind] = Peak(kind, path, per_clock, per_second, source)
    return tuple(peaks.values())


def _rates(ip: IpVersion | None) -> _Rates | None:
    if ip is None:
        return None
    if ip.architecture in (9, 11):
        return _BEFORE_XE
    if (12, 60, 0) <= ip <= (12, 60, 1):  # the first Ponte Vecchio, XL
        return _XE_HPC._replace(float64=16)
    return _RATES.get((ip.architecture, ip.release))


def _offered(gpu: DeviceInfo, rates: _Rates) -> Iterator[tuple[str, str, float, str]]:
    """Type, path, rate and source of what the GPU is known to have, faster paths first."""
    for kind, ratio in _DPAS_VERSUS_FLOAT16.items():
        if gpu.dpas and kind in (gpu.dpas.input_types or ()):
            source = _PUBLISHED if kind in ("int8", "float16") else _DERIVED
            yield kind, "dpas", rates.dpas_float16 * ratio, source
    if gpu.dp4a:
        yield "int8", "dp4a", rates.dp4a, _PUBLISHED
    if gpu.fp16:
        yield "float16", "vector", rates.float16, _PUBLISHED
    yield "float32", "vector", rates.float32, _PUBLISHED
    if gpu.fp64:
        yield "float64", "vector", rates.float64, _PUBLISHED
