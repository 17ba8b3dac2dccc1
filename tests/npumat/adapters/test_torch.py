import copy
from importlib.util import find_spec

import numpy as np
import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.support import require


@pytest.fixture
def torch():
    require(find_spec("torch"), "torch is not installed")
    import torch

    import npumat.torch  # noqa: F401

    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    layers = torch.nn.Linear(20, 30), torch.nn.ReLU(), torch.nn.Linear(30, 5, bias=False)
    return torch.nn.Sequential(*layers).eval()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_are_arrays(torch, dtype):
    a = torch.randn(3, 8, requires_grad=True).to(getattr(torch, dtype))
    b = torch.randn(5, 8).to(a.dtype).T
    assert_product(nm.matmul(a, b, device="emu"), a.detach().float().numpy(), b.float().numpy())


def test_other_tensors_are_refused_by_name(torch):
    with pytest.raises(TypeError, match=r"^b must be a dense CPU tensor.*meta"):
        nm.matmul(torch.ones(2, 2), torch.ones(2, 2, device="meta"))


def test_offload_keeps_the_answers_and_the_state_dict(torch, network):
    x = torch.randn(2, 7, 20)
    expected, names = network(x), list(network.state_dict())
    assert nm.torch.offload(network, device="emu:rk3588", compute="float16") is network
    assert [type(layer).__module__ for layer in network[::2]] == ["npumat.torch"] * 2
    assert torch.allclose(network(x), expected, atol=2e-3)
    assert torch.equal(copy.deepcopy(network)(x), network(x))
    assert list(network.state_dict()) == names
    with pytest.raises(RuntimeError, match="for inference"):
        network(x.requires_grad_()).sum().backward()


def test_a_refusal_leaves_the_model_alone(torch, network):
    network[0].half()
    with pytest.raises(nm.UnsupportedError, match='compute="float16"'):
        nm.torch.offload(network, device="emu:rk3588")
    assert type(network[0]) is torch.nn.Linear
    with pytest.raises(ValueError, match="skip names no module"):
        nm.torch.offload(network, skip=["9"])
    nm.torch.offload(network, device="emu:rk3588", skip=["2"])
    assert [type(layer) for layer in network[::2]] == [nm.torch.Linear, torch.nn.Linear]


def test_torchs_fused_encoder_does_not_bypass_the_device(torch):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = layer(x)
        nm.torch.offload(layer, device="emu")
        assert torch.allclose(layer(x), expected, atol=1e-5)
        layer.linear1.prepared.close()
        with pytest.raises(ValueError, match="closed"):
            layer(x)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_grouped_gradients_equal_autograds(torch, dtype, tolerance):
    x = torch.randn(6, 8).to(getattr(torch, dtype)).requires_grad_()
    w = torch.randn(4, 3, 8).to(x.dtype).requires_grad_()
    ids, grad = torch.tensor([2, 0, -1, 2, 1, 0]), torch.randn(6, 3).to(x.dtype)
    expected = torch.einsum("mk,mnk->mn", x, w[ids]) * (ids >= 0)[:, None]
    y = nm.torch.grouped_matmul(x, w, ids, device="emu")
    ours, theirs = ((z, *torch.autograd.grad(z, (x, w), grad)) for z in (y, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.model
def test_minilm_on_an_rk3588(torch):
    require(find_spec("transformers"), "transformers is not installed")
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        require(False, f"{name} cannot be downloaded: {error}")
    texts = ["A man is eating food.", "The board multiplies matrices on three cores.", "Rain."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")

    def embed():
        with torch.no_grad():
            states = model(**batch).last_hidden_state
        return (states * batch["attention_mask"][..., None]).sum(1)

    expected = embed()
    with nm.device("emu:rk3588", cores=[0, 1, 2]) as device:
        nm.torch.offload(model, device=device, compute="float16")
        assert device.stats()["weights"] == 37
        cosines = torch.cosine_similarity(embed().double(), expected.double())
    print("cosines:", cosines.tolist())
    assert np.all(cosines.numpy() >= 0.9999)
