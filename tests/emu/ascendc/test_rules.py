"""Each rule, broken."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest

from emu import ascendc
from emu.ascendc import GlobalTensor, LocalTensor, Matmul, MatmulConfig, MatmulType
from emu.ascendc._rules import RULES
from tests.emu.ascendc.kernel import E2M1, FLOAT, kernel, typed
from tests.support import ROOT

E8M0 = "fp8_e8m0_t"
DUAL = MatmulConfig(enable_mix_dual_master=True)
NZ_A = typed(format="NZ", scale_is_trans=True, scale_format="NZ")


def zeros(count):
    return np.zeros(count, np.uint8)


def on(k, *steps):
    """Take each step with the kernel."""
    for step in steps:
        step(k)


def run(k):
    k.set_all().mm.iterate_all(k.c)


def nz_scale_a_transposed():
    k = kernel(typed(scale_format="NZ"))
    k.mm.set_tensor_scale_a(k.scale_a, True)


def unended():
    k, other = kernel(), kernel()
    ascendc.regist_matmul_obj(k.pipe, k.mm, k.tiling, other.mm, other.tiling)
    run(k)
    k.mm.end()
    run(other)
    assert np.array_equal(other.out, other.exact)
    run(k)


def new_shape_without_tensors(k):
    run(k)
    k.mm.set_org_shape(40, 24, 128)
    k.mm.iterate()


BROKEN = {
    "product": [
        lambda: ascendc.MatmulApiTiling("Atlas A2"),
        lambda: Matmul(typed(), typed(), FLOAT, product="Ascend910_9391"),
    ],
    "template": [lambda: MatmulConfig("BasicBlock")],
    "dual-master": [
        lambda: on(kernel(config=DUAL), lambda k: k.mm.set_tensor_scale_a(k.scale_a)),
        lambda: on(kernel(config=DUAL), lambda k: k.mm.set_tensor_scale_b(k.scale_b, False)),
        lambda: kernel(config=DUAL).mm.iterate(),
        lambda: on(kernel(config=DUAL), lambda k: k.mm.get_tensor_c(k.c)),
    ],
    "type": [
        lambda: Matmul(typed(), typed(E2M1), FLOAT),
        lambda: Matmul(typed("half"), typed("half"), FLOAT),
        lambda: Matmul(typed(), typed(), MatmulType("GM", "ND", "int32")),
        lambda: on(kernel(), lambda k: k.mm.set_tensor_a(GlobalTensor(k.a.data, "fp8_e5m2_t"))),
    ],
    "scale-type": [
        lambda: kernel().mm.set_tensor_scale_a(GlobalTensor(zeros(160))),
        lambda: kernel().mm.set_tensor_scale_a(GlobalTensor(np.ones(160, np.float32))),
    ],
    "position": [
        lambda: Matmul(typed(position="VECIN"), typed(), FLOAT),
        lambda: typed(src_pos="TSCM"),
        lambda: LocalTensor(zeros(1), "GM"),
        lambda: kernel().mm.set_tensor_a(kernel(typed(position="VECOUT")).a),
    ],
    "scale-position": [
        lambda: Matmul(typed(scale_position="VECCALC"), typed(), FLOAT),
        lambda: kernel().mm.set_tensor_scale_a(LocalTensor(zeros(160), "VECIN", E8M0)),
    ],
    "format": [
        lambda: kernel(typed(position="TSCM")),
        lambda: kernel(typed(scale_position="TSCM")),
    ],
    "vector": [
        lambda: kernel(typed(format="VECTOR")),
        lambda: kernel(typed(format="VECTOR", scale_format="ND"), shape=(1, 8, 64)),
        lambda: kernel(typed(format="VECTOR", is_trans=True), shape=(1, 8, 64)),
        lambda: kernel(typed(format="VECTOR", position="VECOUT"), shape=(1, 8, 64)),
        lambda: kernel(b_type=typed(format="VECTOR"), shape=(1, 1, 64)),
    ],
    "mad-type": [lambda: kernel(tune=lambda tiler: tiler.set_mad_type("NORMAL"))],
    "tiling": [
        lambda: ascendc.MatmulApiTiling().get_tiling(),
        lambda: kernel(core=(41, 24, 128)),
        lambda: kernel(core=(40, 24, 64)),
        lambda: kernel(tune=lambda tiler: tiler.set_fix_split(24, 16)),
        lambda: kernel(tune=lambda tiler: tiler.set_fix_split(64, 16)),
        lambda: kernel(tune=lambda tiler: tiler.enable_bias(True)),
        lambda: dataclasses.replace(kernel().tiling, base_k=32),
    ],
    "agreement": [
        lambda: kernel(tune=lambda tiler: tiler.set_scale_a_type("VECOUT", "ND")),
        lambda: kernel(tune=lambda tiler: tiler.set_c_type("GM", "ND", "half")),
    ],
    "transpose": [
        lambda: on(kernel(), lambda k: k.mm.set_tensor_a(k.a, True)),
        lambda: on(kernel(b_type=typed(is_trans=True)), lambda k: k.mm.set_tensor_b(k.b)),
        lambda: run(kernel(tune=lambda tiler: tiler.set_a_type("GM", "ND", "fp8_e4m3fn_t", True))),
    ],
    "scale-nz": [
        nz_scale_a_transposed,
        lambda: kernel(NZ_A),
        lambda: on(
            kernel(b_type=typed(scale_format="NZ", scale_is_trans=True)),
            lambda k: k.mm.set_tensor_scale_b(k.scale_b, False),
        ),
    ],
    "scale-istrans": [
        lambda: on(kernel(), lambda k: k.mm.set_tensor_scale_a(k.scale_a, True)),
        lambda: on(kernel(), lambda k: k.mm.set_tensor_scale_b(k.scale_b)),
    ],
    "scale-bias": [
        lambda: run(kernel(bias_type=FLOAT, tune=lambda tiler: tiler.set_scale_b_type("GM", "ND")))
    ],
    "size": [
        lambda: kernel().mm.set_tensor_a(kernel(shape=(39, 24, 128)).a),
        lambda: on(kernel(), lambda k: setattr(k, "b", k.b[1]), run),
        lambda: on(kernel(), lambda k: setattr(k, "c", k.c[1]), run),
        lambda: kernel(bias_type=FLOAT).mm.set_bias(GlobalTensor(zeros(92), "float")),
    ],
    "scale-size": [
        lambda: kernel().mm.set_tensor_scale_a(GlobalTensor(zeros(159), E8M0)),
        lambda: on(
            kernel(shape=(8, 8, 96)),
            lambda k: setattr(k, "scale_a", GlobalTensor(zeros(24), E8M0)),
            run,
        ),
    ],
    "scale-padding": [lambda: on(kernel(shape=(8, 8, 96)), lambda k: k.scale_b.data.fill(1), run)],
    "nz-padding": [
        lambda: on(kernel(typed(format="NZ"), shape=(8, 8, 60)), lambda k: k.a.data.fill(1), run)
    ],
    "even-blocks": [
        lambda: kernel(typed(position="VECOUT"), shape=(8, 8, 96)),
        lambda: kernel(typed(position="VECOUT")).mm.set_tail(k=96),
    ],
    "fp4-inner": [
        lambda: kernel(typed(E2M1), typed(E2M1), (8, 7, 64)),
        lambda: on(kernel(typed(E2M1), typed(E2M1)), lambda k: k.mm.set_tail(n=3), run),
        lambda: kernel(typed(E2M1), typed(E2M1)).a[1],
    ],
    "alignment": [
        lambda: on(kernel(typed(position="VECOUT")), lambda k: k.mm.set_tensor_a(k.a[16])),
        lambda: kernel(bias_type=MatmulType("TSCM", "ND", "float")).mm.set_bias(
            LocalTensor(zeros(96), "TSCM", "float")
        ),
    ],
    "workspace": [
        lambda: run(kernel(typed(scale_position="VECOUT"))),
        lambda: kernel().mm.set_local_workspace(LocalTensor(zeros(64), "TSCM")),
    ],
    "bias": [lambda: kernel().mm.set_bias(GlobalTensor(zeros(96), "float"))],
    "shape": [lambda: on(kernel(), lambda k: k.mm.set_org_shape(39, 24, 128), run)],
    "partial-sum": [
        lambda: kernel().set_all().mm.iterate(True),
        lambda: kernel(shape=(16, 16, 64)).set_all().mm.iterate(True),
    ],
    "atomic": [lambda: on(kernel().set_all(), lambda k: k.mm.iterate_all(k.c, 4))],
    "order": [
        lambda: Matmul(typed(), typed(), FLOAT).iterate(),
        lambda: kernel().mm.iterate(),
        lambda: kernel().set_all().mm.set_org_shape(40, 24, 128),
        lambda: on(
            kernel(),
            lambda k: k.mm.set_tensor_scale_a(k.scale_a),
            lambda k: k.mm.set_org_shape(40, 24, 128),
        ),
        lambda: on(kernel(shape=(16, 16, 64)).set_all(), lambda k: k.mm.get_tensor_c(k.c)),
        lambda: on(kernel(), run, lambda k: k.mm.iterate_all(k.c)),
        lambda: new_shape_without_tensors(kernel()),
    ],
    "end": [unended],
}


@pytest.mark.parametrize(
    ("rule", "case"), [(rule, i) for rule in RULES for i in range(len(BROKEN[rule]))]
)
def test_the_error_names_the_rule(rule, case):
    with pytest.raises(ascendc.RuleError) as caught:
        BROKEN[rule][case]()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.rule == rule
    assert RULES[rule] in str(copy)


@pytest.mark.parametrize(
    ("call", "kind", "tiling"), list(itertools.product((False, True), repeat=3))
)
@pytest.mark.parametrize("bias", [None, FLOAT])
def test_which_scale_flags_are_legal(bias, call, kind, tiling):
    def tune(tiler):
        tiler.set_scale_a_type("GM", "ND", tiling)

    k = kernel(typed(scale_is_trans=kind), bias_type=bias, tune=tune)
    try:
        k.mm.set_tensor_scale_a(k.scale_a, call)
        legal = True
    except ascendc.RuleError:
        legal = False
    assert legal == (call == kind == tiling if bias else kind or not call)


def test_a_refused_call_leaves_c_and_the_object_as_they_were():
    k = kernel(tune=lambda tiler: tiler.set_fix_split(16, 16)).set_all()
    with pytest.raises(ascendc.RuleError):
        k.mm.iterate_all(k.c[1])
    assert not k.out.any()
    k.mm.iterate_all(k.c)
    assert np.array_equal(k.out, k.exact)


def test_the_manual_names_every_rule_and_export():
    manual = (ROOT / "docs" / "ascendc.md").read_text()
    assert [name for name in (*RULES, *ascendc.__all__) if f"`{name}" not in manual] == []
