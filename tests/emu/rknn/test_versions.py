"""The virtual librknnrt as older and later releases."""

import numpy as np
import pytest

from npumat._ffi.library import prototypes
from tests.emu.rknn.api import NATIVE, NORMAL, Matmul, tiled, virtual

SINCE_2_0 = {
    "rknn_create_mem2",
    "rknn_matmul_set_quant_params",
    "rknn_matmul_get_quant_params",
    "rknn_matmul_set_dynamic_shape",
    "rknn_B_normal_layout_to_native_layout",
}
OLD_NAME, NEW_NAME = "rknn_matmul_create_dyn_shape", "rknn_matmul_create_dynamic_shape"


@pytest.mark.parametrize(
    ("version", "absent", "types"),
    [
        ("1.5.2", {*SINCE_2_0, OLD_NAME, NEW_NAME, "rknn_mem_sync"}, [1, 2]),
        ("1.6.0", {*SINCE_2_0, OLD_NAME, NEW_NAME}, [1, 2, 10]),
        ("2.0.0b0", {NEW_NAME}, [1, 2, 3, 4, 10]),
        ("2.1.0", {OLD_NAME}, [1, 2, 3, 4, 9, 10]),
        ("2.10.0", {OLD_NAME}, [1, 2, 3, 4, 9, 10]),
    ],
)
def test_symbols_types_and_banner(version, absent, types):
    runtime = virtual(version=version)
    assert {name for name in prototypes(runtime.header) if not hasattr(runtime.lib, name)} == absent
    assert [type_ for type_ in range(17) if Matmul(runtime, type=type_).status == 0] == types
    matmul, found = Matmul(runtime, AC_layout=NATIVE), runtime.ffi.new("rknn_sdk_version *")
    assert matmul.load().is_right()
    assert runtime.lib.rknn_query(matmul.ctx, 5, found, 511) == -5
    assert runtime.lib.rknn_query(matmul.ctx, 5, found, 512) == 0
    assert runtime.ffi.string(found.api_version).decode().startswith(f"{version} (")
    assert runtime.ffi.string(found.drv_version) == b"0.9.8"


@pytest.mark.parametrize("version", ["1.5.2", "1.6.0", "2.3.2"])
def test_before_2_0_native_a_needs_rows_in_fours(version):
    """As the real ones were seen to."""
    runtime = virtual(version=version)
    right = [Matmul(runtime, (m, 64, 64), AC_layout=NATIVE).load().is_right() for m in (1, 6, 8)]
    assert right == [True, version == "2.3.2", True]


def test_before_2_0_the_layout_fields_are_wider():
    runtime = virtual("rk3566", version="1.5.2")
    matmul = Matmul(runtime, B_layout=NORMAL, B_quant_type=2, AC_layout=NATIVE)
    assert matmul.described()["B"]["dims"] == [4, 2, 16, 32]
    assert matmul.described()["C"]["dims"] == [16, 4, 4]
    assert matmul.load().is_right()


@pytest.mark.parametrize(("type_", "limit"), [(1, 2048), (2, 4096)])
def test_1_5_2_takes_rows_of_4096_bytes(type_, limit):
    runtime = virtual(version="1.5.2")
    assert [Matmul(runtime, (1, k, 64), type=type_).status for k in (limit, limit + 32)] == [0, -5]


def test_the_converter_of_2_0_has_seven_arguments():
    runtime = virtual(version="2.0.0b0")
    ffi, b = runtime.ffi, np.arange(64 * 32, dtype=np.uint16).reshape(64, 32)
    name, native = "rknn_B_normal_layout_to_native_layout", np.empty(b.size, b.dtype)
    convert = ffi.cast(f"{name}_2_0", getattr(runtime.lib, name))
    assert convert(ffi.from_buffer(b), ffi.from_buffer(native), 64, 32, 16, 32, 1) == 0
    assert np.array_equal(native, tiled(b, 16, 32, 8192))
    assert Matmul(runtime, [(1, 64, 64), (2, 64, 64)]).status == 0


@pytest.mark.parametrize("version", ["1.4.0", "2.3", "latest"])
def test_a_version_that_cannot_be_is_refused(version):
    with pytest.raises(ValueError, match=r"from 1\.5\.2 on"):
        virtual(version=version)
