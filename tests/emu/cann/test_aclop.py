"""MatrixDiagV3 through aclop."""

import json

import numpy as np
import pytest

from tests.emu.cann.card import BF16, CODES
from tests.support import DATA

X = np.int32([1, 2])
Y = np.diag(X)


def operator(card, x, y, k=0, rows=-1, columns=-1, align="RIGHT_LEFT", padding=0, values="const"):
    """The arguments that the aclop calls share. `values` says how k and the sizes are given."""
    arrays = [x, *(np.array(v, "i4") for v in (k, rows, columns)), np.array(padding, x.dtype), y]
    descs, buffers = [], []
    for index, array in enumerate(arrays):
        desc = card.lib.aclCreateTensorDesc(CODES[array.dtype], array.ndim, list(array.shape), 2)
        address, host = card.upload(array), card.ffi.from_buffer(array.tobytes())
        if 1 <= index <= 3 and values == "const":
            card.aclSetTensorConst(desc, host, array.nbytes)
        elif 1 <= index <= 3 and values == "host":
            card.aclSetTensorPlaceMent(desc, 1)
            address = host
            card.undo.callback(card.ffi.release, host)
        descs.append(desc)
        buffers.append(card.lib.aclCreateDataBuffer(address, array.nbytes))
        card.undo.callback(card.aclDestroyTensorDesc, desc)
        card.undo.callback(card.aclDestroyDataBuffer, buffers[-1])
    card.addresses[id(y)] = address
    attr = card.lib.aclopCreateAttr()
    card.undo.callback(card.aclopDestroyAttr, attr)
    card.aclopSetAttrString(attr, b"align", align.encode())
    return b"MatrixDiagV3", 5, descs[:5], buffers[:5], 1, descs[5:], buffers[5:], attr


def matrix_diag(card, x, y, *arguments, **options):
    y = np.zeros_like(y)
    card.aclopCompileAndExecute(
        *operator(card, x, y, *arguments, **options), 0, 0, None, card.stream
    )
    card.sync()
    return card.result(y)


def test_results_and_refusals_equal_those_of_huaweis_kernel(a2):
    vectors = json.loads((DATA / "matrix_diag_v3_vectors.json").read_text())
    for case in vectors["cases"]:
        x = np.arange(1, np.prod(case["x_shape"]) + 1, dtype="i4").reshape(case["x_shape"])
        rest = (
            case["k"],
            case["num_rows"],
            case["num_cols"],
            case["align"],
            vectors["padding_value"],
        )
        if "y" in case:
            assert matrix_diag(a2, x, np.int32(case["y"]), *rest).tolist() == case["y"]
        else:
            with a2.refuses(500002, "MatrixDiagV3: "):  # for the inputs, not for y's shape
                matrix_diag(a2, x, Y, *rest)


@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "c16"])
def test_types_with_sizes_placed_on_the_host(a2, dtype):
    y = Y.astype(dtype)
    np.testing.assert_array_equal(matrix_diag(a2, X.astype(dtype), y, values="host"), y)


@pytest.mark.parametrize(
    ("x", "y", "options", "text"),
    [
        (X.astype(BF16), Y.astype(BF16), {}, "bfloat16"),
        (X, Y.astype("f4"), {}, "y must be int32"),
        (X, Y[:1], {}, "y must have shape"),
        (X, Y, {"rows": [2]}, "rank 0"),
        (X, Y, {"padding": [0]}, "rank 0"),
        (X, Y, {"values": "device"}, "constant or placed"),
    ],
)
def test_refusals(a2, x, y, options, text):
    with a2.refuses(500002, text):
        matrix_diag(a2, x, y, **options)


def test_an_empty_matrix_would_divide_by_zero(a2):
    with a2.reports("divides"):
        matrix_diag(a2, X[:0], Y[:0, :0])


@pytest.mark.parametrize(("soc", "code"), [("Ascend950DT_9582", 200006), ("Ascend310B1", 100024)])
def test_chips_without_it(open_card, soc, code):
    card = open_card(soc=soc)
    with card.refuses(code):
        matrix_diag(card, X, Y)


def test_execute_runs_only_what_was_compiled(a2):
    y = Y * 0
    name, count, inputs, _, results, outputs, _, attr = shared = operator(a2, X, y)
    with a2.refuses(100024):
        a2.aclopExecuteV2(*shared, a2.stream)
    a2.aclopCompile(name, count, inputs, results, outputs, attr, 0, 0, None)
    a2.aclopExecuteV2(*shared, a2.stream)
    with a2.reports("synchronize"):
        a2.result(y)
    a2.sync()
    np.testing.assert_array_equal(a2.result(y), Y)
