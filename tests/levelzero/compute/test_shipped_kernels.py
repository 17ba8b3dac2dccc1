"""The shipped SPIR-V on a CPU OpenCL runtime, driven by the real backend."""

import numpy as np
import pytest

import emu._entry
import npumat as nm
from levelzero._kernels import PROGRAMS
from npumat._dtypes import by_name
from tests.levelzero.compute import opencl
from tests.levelzero.compute.cases import assert_right, multiply, weight
from tests.levelzero.compute.executing import ExecutingRuntime
from tests.operands import random
from tests.support import require

INT4_PROGRAMS = [program for program in PROGRAMS if program.layout == "int4"]
WIDE_INT4_PROGRAMS = [program for program in INT4_PROGRAMS if program.type != "float16"]
# Each edge of each tile: one short, exact and one over, on both sides of the few-rows switch.
SHAPES = [
    (1, 1, 1),
    (1, 300, 33),
    (3, 15, 65),
    (5, 33, 7),
    (8, 64, 64),
    (9, 1, 1),
    (9, 17, 129),
    (16, 32, 128),
    (17, 47, 31),
    (25, 96, 65),
    (33, 130, 17),
    (64, 31, 63),
    (65, 81, 70),
]


@pytest.fixture(autouse=True)
def _opencl():
    require(opencl.LOADER.exists(), "no CPU OpenCL runtime; run .ci/install-opencl")


@pytest.fixture(params=PROGRAMS, ids=lambda program: program.name)
def program(request):
    return request.param


@pytest.fixture
def runtime(program):
    return ExecutingRuntime({8: "dg2", 16: "bmg", 0: "mtl"}[program.width])


@pytest.fixture
def backend(runtime):
    opened = emu._entry.open_backend(runtime.chip, runtime=runtime)
    yield opened
    opened.close()
    assert runtime.report() == []


def test_ragged_shapes(program, runtime, backend):
    for index, (m, k, n) in enumerate(SHAPES):
        a = random((m, k), program.type)
        b = weight(program.mode, k, n, (16, 32, None, 48, 128)[index % 5], symmetric=index % 3 == 0)
        assert_right(multiply(backend, program.mode, a, b), a, b)
    assert runtime.executed == {program.name, f"{program.name}_rows"}


@pytest.mark.parametrize(("m", "k", "n"), [(3, 47, 19), (10, 21, 37)])
def test_a_batch_is_one_launch(program, runtime, backend, m, k, n):
    a, b = random((3, m, k), program.type), weight(program.mode, k, n, 16, batch=(3,))
    assert_right(multiply(backend, program.mode, a, b), a, b)
    assert runtime.calls["zeCommandListAppendLaunchKernel"] == 1


@pytest.mark.parametrize("group_size", [32, 128, None])
def test_slices_of_a_long_k_start_within_groups(program, backend, group_size):
    """Each of 16 sub-groups has 80 elements of this K, but for the last two."""
    a, b = random((2, 1131), program.type), weight(program.mode, 1131, 9, group_size)
    assert_right(multiply(backend, program.mode, a, b), a, b)


@pytest.mark.parametrize("m", [4, 11])
def test_extreme_values_stay_where_they_belong(program, backend, m):
    k, n, mode = 37, 19, program.mode
    a, b = random((m, k), program.type), weight(mode, k, n)
    if program.type == "int8":
        a[0], a[1], b[:, 0], b[:, -1] = -128, 127, -128, 127
        assert_right(multiply(backend, mode, a, b), a, b)
        return
    dense = isinstance(b, np.ndarray)
    a[1, 0], a[-1, -1] = np.nan, np.inf
    if dense:
        b[-1, -1] = -np.inf
    out = multiply(backend, mode, a, b)
    rows, columns = [0, *range(2, m - 1)], slice(-1 if dense else None)
    assert np.isnan(out[1]).all()
    assert not np.isfinite(out[-1]).any()
    assert_right(out[rows, columns], a[rows], b[:, columns] if dense else b)
    if dense:  # padding has not turned an infinity into NaN
        assert np.isinf(out[-1]).all()
        assert np.isinf(out[rows, -1]).all()
    a, b = a[rows, :5], weight(mode, 5, 3)  # in the same working buffers
    assert_right(multiply(backend, mode, a, b), a, b)


@pytest.mark.parametrize("program", INT4_PROGRAMS, ids=lambda program: program.name)
def test_every_code_with_every_zero_point(program, backend):
    codes = np.repeat(np.arange(-8, 8, dtype=np.int8)[:, None], 16, axis=1)
    scales = np.full((1, 16), 0.3, np.float32)
    b = nm.AffineArray(codes, scales, codes.T[:1], format="int4", axis=0)
    out = multiply(backend, program.mode, np.eye(16, dtype=by_name(program.type)), b)
    assert np.array_equal(out, b.dequantize())


@pytest.mark.parametrize("chip", ["dg2", "bmg", "mtl"])
def test_the_public_call_passes_its_first_use_check_on_them(chip):
    a, b = random((20, 50), "float16"), random((50, 30), "float16", 1)
    runtime = ExecutingRuntime(chip)
    with nm.device(f"emu:{chip}", runtime=runtime) as device:
        assert_right(nm.matmul(a, b, device=device), a, b)
    assert len(runtime.executed) == 2


@pytest.mark.parametrize("m", [3, 9])
@pytest.mark.parametrize("program", WIDE_INT4_PROGRAMS, ids=lambda program: program.name)
def test_int4_sums_overflow_only_where_the_true_ones_do(program, backend, m):
    """Huge activations meet small scales, and tiny ones large scales, over a ragged K."""
    codes, zeros = np.full((40, 4), 7, np.int8), np.full((2, 4), -8, np.int8)
    for size, scales in [(3e38, [1e-4, -3e-20, 2.0**-130, 0]), (1e-37, [1e4, -3e20, 2e37, 1])]:
        scales = np.array([scales] * 2, np.float32)
        b = nm.AffineArray(codes, scales, zeros, format="int4", axis=0, group_size=32)
        a = np.full((m, 40), size, by_name(program.type))
        assert_right(multiply(backend, program.mode, a, b), a, b)
