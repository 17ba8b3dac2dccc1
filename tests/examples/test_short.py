"""The examples that need no model."""

import re
import runpy
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import ROOT, require, run_python

EXAMPLES = ROOT / "examples"
PRINTS = {
    "01_matmul.py": r"ran on emu;.*ran on emu:rk3588; largest error \d\.\de-0[4-7].*C kernels",
    "02_prepare.py": r"\(300, 128\) int32 \[256 257 258\] on emu:rk3588",
    "03_explain.py": r"device +emu .*skipped +emu:rk3588.*device +emu:rk3588",
    "04_quantise.py": r"int8 +50%.* 0\.\d% error.*int4 +26%.*mxfp4_e2m1 +27%",
    "05_faults.py": r"caught: rknn_matmul_run failed.*gives 32",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("[0-9]*.py")), ids=lambda path: path.name)
def test_numbered(path):
    assert re.search(PRINTS[path.name], run_python(path, NPUMAT_DEVICE="emu").stdout, re.S)


@pytest.mark.parametrize("options", ["--device emu", "--device emu:rk3588 --compute float16"])
def test_moe_trains(options):
    printed = run_python(EXAMPLES / "moe.py", "--steps", 100, *options.split()).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 5


def test_moes_gradients_match_finite_differences():
    moe, rng = runpy.run_path(str(EXAMPLES / "moe.py")), np.random.default_rng(0)
    weights = {name: w.astype(np.float64) for name, w in moe["initial_weights"](rng).items()}
    x, d_y = rng.standard_normal((2, 6, moe["WIDTH"]))
    y, backward = moe["forward"](weights, x, device="emu")
    for name, gradient in backward(d_y).items():
        step = 1e-7 * rng.standard_normal(gradient.shape)
        moved, _ = moe["forward"](weights | {name: weights[name] + step}, x, device="emu")
        assert np.sum((moved - y) * d_y) == pytest.approx(np.sum(gradient * step), rel=1e-4)


@pytest.mark.slow
def test_search_finds_the_same_on_a_device_and_on_a_cluster(tmp_path):
    require(find_spec("distributed"), "dask[distributed] is not installed")
    np.save(tmp_path / "more.npy", np.random.default_rng(0).standard_normal((2, 128)))
    changes = "--insert", tmp_path / "more.npy", "--delete", 0, 20001  # copies of the first two
    command = EXAMPLES / "search.py", "--device", "emu:rk3588", *changes
    alone, shared = run_python(*command).stdout, run_python(*command, "--workers", 2).stdout
    assert re.findall(r"query \d: #(\d+)", alone) == ["20000", "1", "2"]
    assert not re.search(r"#(0|20001) ", alone)
    assert "on 2 workers" in shared
    assert re.findall(r"#\d+", shared) == re.findall(r"#\d+", alone)
