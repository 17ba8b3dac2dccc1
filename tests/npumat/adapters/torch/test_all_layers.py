"""`layers="all"`: each kind of product against torch's own."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import npumat as nm
from tests.npumat.adapters.torch.support import (
    EXACT,
    NPU,
    Call,
    assert_close,
    assert_moves,
    functional,
    network,
    nn,
    offload,
    report,
    torch,
)

randn, attend = torch.randn, functional.scaled_dot_product_attention
SCRATCH = "npumat.torch._blocks.SCRATCH_VALUES"

PRODUCTS = {
    "linear": (lambda x, w, b: functional.linear(input=x, weight=w, bias=b), (2, 3, 8), (5, 8)),
    "a computed bias": (lambda x, w, b: functional.linear(x, w, b * 2), (8,), (5, 8)),
    "a computed weight": (lambda x, w, b: functional.linear(x, w.tanh(), b), (3, 8), (5, 8)),
    "a transposed weight": (lambda x, w, b: x @ w.T + b, (3, 8), (5, 8)),
    "halves": (lambda x, w, b: x.matmul(w[:8]) + x.mm(w[8:]), (3, 8), (16, 5)),
    "a weight on the left": (lambda x, w, b: (w @ x).view(-1), (2, 8, 3), (5, 8)),
    "experts": (lambda x, w, b: torch.bmm(x, w), (2, 3, 8), (2, 8, 5)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (3, 8), (8, 5)),
    "scaled addmm": (lambda x, w, b: b.addmm(x, w, beta=2, alpha=3), (3, 8), (8, 5)),
    "beta 0": (lambda x, w, b: (b[:3] / 0).baddbmm(x, x.mT, beta=0), (2, 3, 8), (1, 1)),
    "broadcast": (lambda x, w, b: x @ x[0, :1].mT, (2, 4, 3, 8), (1, 1)),
    "einsum": (lambda x, w, b: torch.einsum("bhid,bhjd->bihj", x, x + 1), (2, 4, 3, 8), (1, 1)),
    "an ellipsis": (lambda x, w, b: torch.einsum("ndh,...hd->n...", [w, x]), (3, 4, 2), (5, 2, 4)),
}


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, keep):
    function, x, w = PRODUCTS[name]
    assert_moves(Call(function, w=randn(w), b=randn(5)), randn(x), keep_weights=keep)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, :1] @ x[:1], "K of under 4"),
        (lambda x: x.long() @ x.long(), "not floats"),
        (lambda x: torch.mm(x, x, out=torch.empty(8, 8)), "out="),
        (lambda x: torch.einsum("ij,jk,kl->il", x, x, x), "two operands"),
        (lambda x: torch.tensordot(x, x, 1), "no product for this"),
        (lambda x: torch.conv1d(x, x[:, None, :3], groups=8), "groups are too small"),
        (lambda x: x.double() @ x.double(), "cannot multiply float64"),
        (torch.vmap(lambda x: x.expand(4, 8) @ x[:, None]), "transformed"),
        (torch.autocast("cpu")(lambda x: x @ x), "autocast"),
    ],
)
def test_what_is_left_is_right_and_has_its_reason(function, reason):
    x = randn(8, 8)
    model = offload(Call(function), device="emu:rk3588", layers="all")
    assert torch.equal(model(x), function(x))
    assert [reason in row.reason for row in report(model, x).rows] == [True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x,
        lambda x: torch.mm(x[None], x.T),
        lambda x: functional.linear(x, x.half()),
        lambda x: torch.conv1d(x, randn(3, 4, 9)),
        lambda x: torch.conv2d(x, randn(3, 4, 2)),
        lambda x: attend(x, x, x, torch.ones(3, 3, dtype=bool)),
    ],
)
def test_a_wrong_call_gets_torchs_own_error(function):
    with pytest.raises(RuntimeError) as theirs:
        function(randn(4, 8))
    with pytest.raises(RuntimeError) as ours:
        offload(Call(function), device="emu", layers="all")(randn(4, 8))
    assert str(ours.value) == str(theirs.value)


@settings(max_examples=120)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2]))

    def each(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * axes))

    padding = data.draw(st.sampled_from(["same", "valid", None, None])) or each(0, 4)
    stride, bias = 1 if padding == "same" else each(1, 3), data.draw(st.booleans())
    channels = (3, 5) if groups == 1 else (32, 16)
    kind = getattr(nn, f"Conv{axes}d")
    layer = kind(*channels, each(1, 3), stride, padding, each(1, 3), groups, bias)
    x = randn(*data.draw(st.sampled_from([(), (1,), (3,)])), channels[0], *each(1, 12 // axes + 3))
    try:
        layer(x)
    except RuntimeError:  # the kernel is larger than the input
        assume(False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SCRATCH, data.draw(st.sampled_from([1000, 2**21])))
        assert_moves(layer, x, keep_weights=data.draw(st.booleans()))


@pytest.mark.parametrize("order", ["contiguous_format", "channels_last"])
def test_a_convolution_keeps_the_memory_format_and_the_padding_mode(order):
    layer = nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect")
    x = randn(2, 4, 5, 5).contiguous(memory_format=getattr(torch, order))
    assert assert_moves(layer, x, **NPU, tolerance=2e-3)(x).stride() == layer(x).stride()


def test_scratch_is_bounded(monkeypatch):
    def record(self, a, call=nm.Prepared.__call__):
        sizes.append(a.numel())
        return call(self, a)

    sizes = []
    monkeypatch.setattr(SCRATCH, 5000)
    monkeypatch.setattr(nm.Prepared, "__call__", record)
    assert_moves(nn.Conv2d(4, 4, 5), randn(2, 4, 9, 300))
    assert 2500 < max(sizes) <= 5000


HIDDEN = torch.arange(35).reshape(5, 7) % 4 * torch.arange(5)[:, None] > 0  # row 0 sees no key
ATTENTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "a mask of bools": {"attn_mask": HIDDEN},
    "a mask of floats": {"attn_mask": HIDDEN.float().log().expand(2, 4, 5, 7) + randn(4, 1, 7)},
    "padding": {"attn_mask": torch.arange(7) < torch.tensor([3, 7]).view(2, 1, 1, 1)},
}


@pytest.mark.parametrize("scratch", [15, 80, 2**21])
@pytest.mark.parametrize(("shared", "grouped"), [(4, False), (1, False), (2, True)])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_scaled_dot_product_attention(monkeypatch, name, shared, grouped, scratch):
    monkeypatch.setattr(SCRATCH, scratch)
    model = Call(partial(attend, enable_gqa=grouped, **ATTENTIONS[name]))
    assert_moves(
        model, randn(2, 4, 5, 8), randn(2, shared, 7, 8), randn(2, shared, 7, 6), device=EXACT
    )


def test_attention_keeps_float16_scores_from_overflowing_and_drops_out():
    q = torch.full((1, 2, 3, 8), 200, dtype=torch.float16)
    assert_moves(Call(attend), q, q, q, device="emu:rk3588", tolerance=1e-3)
    assert not offload(Call(attend), device=EXACT, layers="all")(q, q, q, None, 1.0).any()


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 6, "vdim": 6}, {"bias": False, "add_bias_kv": True}]
)
def test_multi_head_attention(options, keep):
    layer = nn.MultiheadAttention(16, 2, batch_first=True, **options).eval()
    query, key = randn(2, 5, 16), randn(2, 7, options.get("kdim", 16))
    padding = torch.arange(7) >= torch.tensor([[4], [7]])
    with nm.device("emu:rk3588", cores=[0]) as device:
        npu = {"device": device, "compute": "float16", "tolerance": 2e-3, "keep_weights": keep}
        moved = assert_moves(layer, query, key, key, padding, **npu)
        key = key if "kdim" in options else query
        assert_close(moved(query, key, key, None, False), layer(query, key, key, None, False), 2e-3)
        assert device.stats()["weights"] == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("keep", [True, False])
def test_torchs_transformer(mode, keep):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval()
    with mode():
        assert_moves(model, randn(2, 7, 16), randn(2, 5, 16), device=EXACT, keep_weights=keep)


def test_gradients_are_refused_and_results_may_be_changed_in_place():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(inplace=True))
    y = offload(model, device="emu", layers="all")(randn(2, 9))
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


def test_skip_holds_for_a_layer_whose_parent_reads_its_weight():
    model, x = nn.TransformerEncoderLayer(8, 2, 8).eval(), randn(4, 8)
    offload(model, device=EXACT, layers="all", skip=["self_attn.out_proj", "linear2"])
    left = [(row.layer, row.multiply_adds) for row in report(model, x).rows if row.reason]
    assert left == [("self_attn", 4 * 8 * 8), ("linear2", 4 * 8 * 8)]


def test_a_layer_that_was_skipped_can_follow_later():
    layer = nn.utils.parametrizations.weight_norm(
        Call(lambda x: x @ layer.weight, weight=randn(8, 20))
    )
    model, x = nn.Sequential(layer, network()), randn(3, 8)
    offload(model, **NPU, layers="all", skip=["0", "1.0"])
    assert [row.reason for row in report(model, x).rows] == ["skip= names it"] * 2 + [None]
    assert report(offload(model, **NPU), x).share == 1


def test_values_too_large_for_float16_stay_in_torch():
    x = randn(3, 20) * 1e6
    model = assert_moves(nn.Linear(20, 4), x, **NPU, share=0)
    assert "would turn into inf" in report(model, x).rows[0].reason


@pytest.mark.parametrize("whole", [True, False])
def test_a_model_that_is_compiled_already(whole):
    compiled, x = torch.compile(network(), backend="aot_eager"), randn(3, 20)
    model = compiled if whole else Call(lambda x: model.inner(x))
    if not whole:
        model.inner = compiled
    with torch.no_grad():
        expected = model(x)
        assert_close(offload(model, **NPU, layers="all")(x), expected, 2e-3)
    assert report(model, x).share == 1


def test_grouped_mm_with_an_expert_that_has_no_rows():
    ends = torch.tensor([3, 3, 8], dtype=torch.int32)
    model = Call(lambda x, w: functional.grouped_mm(x, w.mT, offs=ends), w=randn(3, 4, 16))
    assert_moves(model, randn(8, 16), keep_weights=False)


def test_views_of_a_weight_are_prepared_within_a_bound():
    model = Call(lambda x, w: x @ w[: x.shape[1]], w=randn(40, 4))
    with nm.device("emu:rk3588", cores=[0]) as device:
        moved = offload(model, device=device, compute="float16", layers="all")
        for k in range(20, 40):
            assert_close(moved(torch.ones(1, k))[0], model.w[:k].sum(0), 1e-2)
        assert device.stats()["weights"] == 3


def test_with_alternatives_small_work_stays_on_the_cpu():
    options = {"device": "emu:rk3588|emu", "compute": "float16", "layers": "all"}
    model = offload(nn.TransformerEncoderLayer(256, 2, 1024).eval(), **options)
    assert set(report(model, randn(1, 256)).shares) == {"emu", "torch"}
    assert report(model, randn(512, 256)).shares == {"emu:rk3588": 1}


def test_on_the_cpu_attention_stays_fused():
    model = offload(Call(attend), device="emu", layers="all")
    assert "quicker on the CPU" in report(model, *randn(3, 1, 2, 4, 8)).rows[0].reason


def test_no_other_model_or_thread_is_affected():
    def forward(x):
        with ThreadPoolExecutor(1) as pool:
            return other(x), pool.submit(torch.mm, x, x.T).result()

    other, x = network(), randn(9, 20)
    found = offload(Call(forward), **NPU, layers="all")(x)
    assert_close(found, (other(x), x @ x.T), 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_ends_the_interception(error):
    def fail(x):
        raise error

    x = randn(8, 8)
    expected = x @ x
    with pytest.raises(error):
        offload(nn.Sequential(Call(fail)), **NPU, layers="all")(x)
    assert torch.equal(x @ x, expected)


def test_threads_share_a_model():
    def run(x):
        together.wait()
        with torch.no_grad():
            return [moved(x) for _ in range(5)][-1]

    model, inputs = Call(lambda x, w: attend(x @ w, x, x), w=randn(64, 64) / 8), randn(4, 99, 64)
    expected, together = model(inputs), threading.Barrier(4)
    moved = offload(model, device=EXACT, layers="all", keep_weights=False)
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(run, inputs))), expected.detach())


def test_modules_keep_their_classes_and_signatures():
    model = offload(network(), device="emu", layers="all")
    assert type(model[0]) is nn.Linear
    assert list(inspect.signature(model[0].forward).parameters) == ["input"]
