"""`offload` without `layers=`, and what holds for either kind of layers."""

import copy
import io
import pickletools
import sys
import warnings
import zipfile

import pytest

import emu
import npumat as nm
from tests.npumat.adapters.torch.support import (
    NPU,
    Call,
    adapter,
    assert_close,
    network,
    nn,
    offload,
    report,
    torch,
)
from tests.support import DATA, required, run_python

prune = required("torch.nn.utils.prune")
either = pytest.mark.parametrize("layers", ["linear", "all"])
X = torch.linspace(-1, 1, 60).reshape(3, 20)


def test_offload_keeps_the_answers_and_the_state_dict():
    model = network()
    x = torch.randn(2, 7, 20)
    expected, names = model(x), list(model.state_dict())
    assert offload(model, device="emu:rk3588", compute="float16") is model
    assert [type(layer).__module__ for layer in model[::2]] == ["npumat.torch"] * 2
    assert torch.allclose(model(x), expected, atol=2e-3)
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert list(model.state_dict()) == names
    with pytest.raises(RuntimeError, match="for inference"):
        model(x.requires_grad_()).sum().backward()


def test_a_refusal_leaves_the_model_alone():
    model = network()
    model[0].half()
    with pytest.raises(nm.UnsupportedError, match='compute="float16"'):
        offload(model, device="emu:rk3588")
    assert type(model[0]) is torch.nn.Linear
    with pytest.raises(ValueError, match="skip names no module"):
        offload(model, skip=["9"])
    offload(model, device="emu:rk3588", skip=["2"])
    assert [type(layer) for layer in model[::2]] == [adapter.Linear, torch.nn.Linear]


def test_torchs_fused_encoder_does_not_bypass_the_device():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = layer(x)
        offload(layer, device="emu")
        assert torch.allclose(layer(x), expected, atol=1e-5)
        layer.linear1.prepared.close()
        with pytest.raises(ValueError, match="closed"):
            layer(x)


def patch(layer):
    old = layer.forward
    layer.forward = lambda x: 2 * old(x)


ATTACHMENTS = {
    "hook": lambda layer: layer.register_forward_hook(lambda _, __, y: y + 5),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, x: (x[0] * 3,)),
    "patch": patch,
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "new weight_norm": nn.utils.parametrizations.weight_norm,
    "orthogonal": nn.utils.parametrizations.orthogonal,
}


@either
@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("name", ATTACHMENTS)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_what_is_attached_keeps_working(name, layers, keep):
    ours, theirs = network(), network()
    for model in (ours, theirs):
        ATTACHMENTS[name](model[0])
        model.eval()
    offload(ours, device="emu", layers=layers, keep_weights=keep)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(X), theirs(X))
    assert_close(ours.state_dict(), theirs.state_dict(), 0)
    devices = [row.device for row in report(ours, X).rows if row.layer == "0"]
    assert ("emu" if layers == "all" else "torch") == devices[-1]


def test_a_linear_keeps_buffers_and_attributes_and_refuses_hooks():
    layer = nn.Linear(20, 3)
    layer.register_buffer("steps", torch.ones(1))
    layer.tag = "head"
    moved = offload(layer, device="emu")
    assert (type(moved), moved.tag) == (adapter.Linear, "head")
    assert list(moved.state_dict()) == ["weight", "bias", "steps"]
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(20, 3))
    assert_close(adapter.Linear(normed, device="emu")(X), normed(X))
    layer.register_forward_hook(print)
    with pytest.raises(ValueError, match="linear has hooks"):
        adapter.Linear(layer)


def load(model, other):
    model.load_state_dict(other.state_dict())


def assign(model, other):
    model.load_state_dict(other.state_dict(), assign=True)


def copy_in_place(model, other):
    with torch.no_grad():
        for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
            ours[:2] = theirs[:2]
            ours[2:] = theirs[2:]


def change_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)


def set_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data = theirs.data


@either
@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("change", [load, assign, copy_in_place, change_data, set_data])
def test_new_weights_take_the_place_of_the_old(change, layers, keep):
    with nm.device("emu:rk3588", cores=[0]) as device:
        options = {"device": device, "compute": "float16", "keep_weights": keep}
        model, other = offload(network(), layers=layers, **options), network()
        model(X)
        change(model, other)
        assert_close(model(X), other(X), 2e-3)
        assert device.stats()["weights"] == 2


@either
@pytest.mark.parametrize("change", [load, copy_in_place])
def test_a_model_made_in_inference_mode_follows_its_weights(layers, change):
    with torch.inference_mode():
        model, other = offload(network(), device="emu", layers=layers), network()
        change(model, other)
        assert_close(model(X), other(X))


@pytest.mark.parametrize("weight", [None, torch.empty(0), torch.empty(3, 20, device="meta")])
def test_a_linear_outlives_a_weight_that_is_removed_by_hand(weight):
    layer = offload(nn.Linear(20, 3), device="emu")
    expected, layer.weight = layer(X), None if weight is None else nn.Parameter(weight)
    assert torch.equal(layer(X), expected)


@either
def test_complex_layers_and_torchscript_children(layers):
    model, x = nn.Linear(4, 3, dtype=torch.complex64), torch.randn(2, 4, dtype=torch.complex64)
    assert_close(offload(model, device="emu", layers=layers)(x), x @ model.weight.T + model.bias)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        model = nn.Sequential(nn.Linear(20, 20), torch.jit.script(network()))
    expected = model(X)
    assert_close(offload(model, device="emu", layers=layers, keep_weights=False)(X), expected)


@either
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_gradients_are_refused(layers):
    model, autograd = offload(network(), device="emu", layers=layers), torch.autograd.forward_ad
    with torch.no_grad(), autograd.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        model(autograd.make_dual(X, X))


@either
@pytest.mark.parametrize("keep", [True, False])
def test_a_second_offload_moves_the_layers(layers, keep):
    model = network()
    expected = model(X)
    with nm.device("emu:rk3588", cores=[0]) as first:
        offload(model, device=first, compute="float16", layers=layers, keep_weights=keep)
        offload(model, device="emu:rk3576", compute="float16", skip=["2"])
        assert [row.device for row in report(model, X).rows] == ["emu:rk3576", "emu:rk3588"]
        offload(model, device="emu")
        assert first.stats()["weights"] == 0
    assert report(model, X).shares == {"emu": 1}
    assert_close(model(X), expected, 2e-3)


@either
@pytest.mark.parametrize("keep", [True, False])
def test_copies_are_independent_and_pickles_name_the_public_module(layers, keep):
    model = offload(network(), **NPU, layers=layers, keep_weights=keep)
    expected, file = model(X), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    load(model, network())
    for each in copies:
        assert torch.equal(each(X), expected)
        assert report(each, X).shares == {"emu:rk3588": 1}
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    words = {
        word.split()[0] for _, word, _ in pickletools.genops(pickled) if "npumat." in str(word)
    }
    assert words == {"npumat.torch"}


def test_a_model_that_the_first_release_saved_opens():
    model = torch.load(DATA / "format-1" / "offloaded.pt", weights_only=False)
    assert model(torch.ones(2)).tolist() == [6]
    model.load_state_dict({"0.weight": torch.ones(1, 2), "0.bias": torch.zeros(1)})
    assert (model(torch.ones(2)).tolist(), model[0].prepared.device) == ([2], "emu:rk3588")


@either
@pytest.mark.parametrize("keep", [True, False])
def test_compiled_it_still_runs_on_the_device(layers, keep):
    model = offload(network(), **NPU, layers=layers, keep_weights=keep)
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(compiled(X), model(X))
        load(model, other := network())
        assert_close(compiled(X[:2]), other(X[:2]), 2e-3)
    assert report(compiled, X).shares == {"emu:rk3588": 1}


@either
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_follows_its_input(layers):
    model = offload(network(), device="emu", layers=layers)
    with torch.no_grad():
        assert_close(torch.jit.trace(model, X)(X + 1), model(X + 1))


@either
def test_it_keeps_the_defaults_of_its_making(layers):
    with nm.defaults(**NPU):
        rounded = copy.deepcopy(offload(network(), layers=layers))
    exact = copy.deepcopy(offload(network(), layers=layers))
    assert report(rounded, X).shares == {"emu:rk3588": 1}
    with nm.defaults(device="emu:rk3576", compute="int8"):
        assert all(row.route.startswith("float32 x float32") for row in report(exact, X).rows)


@either
@pytest.mark.parametrize(
    ("dtype", "compute"), [("float16", None), ("float32", "float16"), ("float32", "fast")]
)
def test_a_chip_that_gives_only_float16(layers, dtype, compute):
    runtime = emu.runtime("ascend910b4", emu.Faults(version="8.1"), soc="Ascend310P3")
    dtype = getattr(torch, dtype)
    model, x = network(), X
    if layers == "all":
        model, x = nn.TransformerEncoderLayer(20, 2, 16, batch_first=True).eval(), X[None]
    expected = model(x).to(dtype)
    with nm.device("emu:ascend910b4", runtime=runtime) as device:
        offload(model.to(dtype), device=[device, "emu"], compute=compute, layers=layers)
        assert_close(model(x.to(dtype)), expected, 5e-3)
        assert report(model, x.to(dtype)).shares == {device.name: 1}


@either
@pytest.mark.parametrize("device", ["emu:rk3588,emu", "emu|emu:rk3588"])
def test_it_warns_when_float32_passes_an_npu_by(layers, device):
    with pytest.warns(UserWarning, match='emu:rk3588 by.*compute="float16"') as caught:
        offload(network(), device=device, layers=layers)
    assert [each.filename for each in caught] == [__file__]
    with pytest.warns(UserWarning, match="cannot multiply bfloat16"):
        offload(network().bfloat16(), device=device, layers=layers)
    offload(network(), device="emu,emu:rk3588", layers=layers)
    offload(network().half(), device=device, layers=layers)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (nn.Conv2d(3, 3, 3), {}),
        (nn.Linear(2, 2, device="meta"), {}),
        (network(), {"skip": ["0", "2"], "layers": "all"}),
        (network(), {"skip": [""]}),
        (Call(torch.mm, w=torch.ones(4, 4, device="meta")), {"layers": "all"}),
        (nn.Sequential(nn.LSTM(4, 4), nn.Conv1d(8, 8, 3, groups=8)), {"layers": "all"}),
    ],
)
def test_it_warns_when_it_moves_nothing(model, options):
    with pytest.warns(UserWarning, match="moved nothing"):
        assert offload(model, device="emu", **options) is model


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layers": "conv"}, ValueError, 'layers must be "linear" or "all"'),
        ({"keep_weights": "no"}, TypeError, "keep_weights must be"),
        ({"compute": "float8"}, ValueError, "compute"),
        ({"device": "gpu"}, ValueError, "gpu"),
    ],
)
def test_a_wrong_argument_is_named(options, error, words):
    with pytest.raises(error, match=words):
        offload(network(), **options)


@pytest.mark.parametrize(
    ("size", "terminal", "shown"), [(3000, True, True), (3000, False, False), (30, True, False)]
)
def test_a_large_model_shows_progress_on_a_terminal(monkeypatch, size, terminal, shown):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: terminal
    offload(nn.Linear(size, size), device="emu")
    assert bool(stream.getvalue()) == shown


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_its_kernels_start_no_threads_beside_torchs_and_work_after_a_fork():
    code = """if True:
        import os, signal, sys, torch, npumat.torch
        torch.set_num_threads(2)
        layer, x = torch.nn.Linear(512, 512).requires_grad_(False), torch.ones(300, 512)
        expected = layer(x).numpy()
        torch.ones(10**6).exp()  # which starts torch's threads
        threads = len(os.listdir("/proc/self/task"))
        layer = npumat.torch.offload(layer, device="emu")
        assert abs(layer(x).numpy() - expected).max() < 1e-4
        assert len(os.listdir("/proc/self/task")) == threads
        assert "torch._dynamo" not in sys.modules
        if not os.fork():
            signal.alarm(60)
            os._exit(int(abs(layer(x).numpy() - expected).max() > 1e-4))
        assert os.wait()[1] == 0
    """
    run_python("-c", code, OPENBLAS_NUM_THREADS=2, OMP_NUM_THREADS=2)
