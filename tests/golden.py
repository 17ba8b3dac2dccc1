"""The golden vectors in tests/data/golden: what independent packages gave for generated inputs."""

import json
from functools import cache

import numpy as np
import pytest

import npumat as nm
from npumat._dtypes import by_name
from tests.support import DATA

GOLDEN = DATA / "golden"


@cache
def _manifest(topic):
    return json.loads((GOLDEN / topic / "manifest.json").read_text())


@cache
def _archive(topic, name):
    with np.load(GOLDEN / topic / name) as archive:
        return dict(archive)


def cases(topic, **wanted):
    """The manifest's cases whose fields have the wanted values, each with its "topic" added."""
    found = [
        case | {"topic": topic}
        for case in _manifest(topic)["cases"]
        if all(case.get(field) == value for field, value in wanted.items())
    ]
    assert found, f"no {topic} case has {wanted}"
    return found


def each_case(topic, **wanted):
    """A decorator that runs a test once for each such `case`."""
    return pytest.mark.parametrize("case", cases(topic, **wanted), ids=lambda case: case["id"])


def arrays(case):
    """Fresh copies of a case's arrays by name, with float16 and bfloat16 bits in their dtype."""
    archive = _archive(case["topic"], case["file"])
    dtype = case.get("dtype") or case.get("input_dtype")
    found = {name: archive[f"{case['id']}.{name}"].copy() for name in case["arrays"]}
    if dtype not in ("float16", "bfloat16"):
        return found
    return {n: x.view(by_name(dtype)) if x.dtype == np.uint16 else x for n, x in found.items()}


def int4_weight(case):
    """The weight of an int4 case, as a quantised array (..., N, K)."""
    a = arrays(case)
    if case["layout"] == "awq_gemm":
        return nm.AffineArray.from_awq(a["qweight"], a["qzeros"], a["scales"])
    if case["layout"] == "gptq":
        return nm.AffineArray.from_gptq(a["qweight"], a["qzeros"], a["scales"], a["g_idx"])
    if case["layout"] == "gpt_oss_mxfp4":
        return nm.MXArray.from_blocks(a["blocks"], a["scales"])
    return nm.AffineArray.from_compressed_tensors(
        a["weight_packed"], a["weight_scale"], a["weight_shape"], a.get("weight_zero_point")
    )


def mx_operands(case):
    """a [M,K] and b [N,K] of an MX matmul case, whose y_f64 is a @ b.T."""
    a = arrays(case)
    return tuple(
        nm.MXArray(a[f"{x}_codes"], a[f"{x}_scale"], format=case[f"format_{x}"], axis=1)
        for x in "ab"
    )
