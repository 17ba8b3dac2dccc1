"""Takes every selected kernel through Intel's real driver, checks it, and prints the facts as JSON.

Run it where the driver shows a simulated GPU: python -m tests.levelzero.compute.drive
Kernels do not execute there.
"""

import argparse
import json
import re
import warnings
from dataclasses import replace

import levelzero
import npumat as nm
from benchmarks.intel_kernels import disassembly
from levelzero._backend import LevelZeroBackend
from levelzero._capi import call
from levelzero._probe import chips
from levelzero._probe.discovery import discover
from levelzero._records import IpVersion
from tests.levelzero.compute.cases import multiply, weight
from tests.operands import random


def native_binary(module):
    lib, handle = module._context._lib, module._handle.value
    size = lib.ffi.new("size_t *")
    call(lib, "zeModuleGetNativeBinary", handle, size, lib.ffi.NULL)
    binary = lib.ffi.new("uint8_t[]", size[0])
    call(lib, "zeModuleGetNativeBinary", handle, size, binary)
    return bytes(binary)


def launch_everything(ocloc, ip_version):
    lib, report = levelzero.load(), {}
    gpu = discover(lib)[0]
    record = gpu.record
    if ip_version:
        ip_version = IpVersion(*map(int, ip_version.split(".")))
        _, dp4a, dpas, _ = chips.generation(ip_version)
        record = replace(record, ip_version=ip_version, dp4a=dp4a, dpas=dpas)
    backend = LevelZeroBackend(lib, gpu._replace(record=record))
    for mode, program in backend._programs.items():
        for *batch, m in [(3,), (40,), (2, 3), (2, 400)]:
            a, b = random((*batch, m, 70), mode.a), weight(mode, 70, 45, batch=batch)
            multiply(backend, mode, a, b)
        module = backend._session.modules[program]
        for entry in module.kernels:
            report[entry] = {"spill": backend._session.kernels[entry].spill_bytes}
        if ocloc:
            code = disassembly(ocloc, native_binary(module), str(record.ip_version))
            for entry in module.kernels:
                for name in ("dpas", "dp4a"):
                    report[entry][name] = len(re.findall(rf"\s{name}(?:\.8x8)? +\(", code[entry]))
    backend.close()
    return report


def routing():
    """What users get from a device that answers every call with success, and computes nothing."""
    a, b = random((4, 32), "float16"), random((32, 8), "float16")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            nm.matmul(a, b, device="levelzero")
        except nm.UnsupportedError as error:
            refusal = str(error)
        else:
            refusal = None
        plan = nm.explain(a, b, device="auto")
    return {
        "refusal": refusal,
        "warnings": len(caught),
        "auto": str(plan.device),
        "skipped": dict(plan.skipped),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ocloc", help="disassemble the driver's own machine code with this")
    parser.add_argument("--ip-version", help="the GPU's, for a driver too old to tell")
    options = parser.parse_args()
    kernels, outcome = launch_everything(options.ocloc, options.ip_version), routing()
    print(json.dumps({"kernels": kernels, **outcome}))
    for entry, facts in kernels.items():
        assert facts["spill"] == 0, entry
        for name in ("dpas", "dp4a") if options.ocloc else ():
            assert bool(facts[name]) == entry.startswith(name), entry
    assert "first-use check" in outcome["refusal"]
    assert "first-use check" in outcome["skipped"]["levelzero"]
    assert outcome["auto"] == "emu"
    assert outcome["warnings"]


if __name__ == "__main__":
    main()
