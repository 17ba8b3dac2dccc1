"""`keep_weights=False`."""

import gc

import pytest

import npumat as nm
from tests.npumat.adapters.torch.support import (
    NPU,
    Call,
    assert_close,
    assert_moves,
    network,
    nn,
    offload,
    torch,
)

StorageWeakRef = torch.multiprocessing.reductions.StorageWeakRef
FREE = {"layers": "all", "keep_weights": False}


@pytest.mark.parametrize("layers", ["linear", "all"])
def test_torchs_copy_is_freed_and_the_parameter_keeps_its_facts(layers):
    model = network()
    memory = StorageWeakRef(model[0].weight.untyped_storage())
    offload(model, **NPU, layers=layers, keep_weights=False)
    gc.collect()
    assert memory.expired()
    weight = next(model.parameters())
    assert (weight.shape, weight.dtype, weight.device.type) == ((30, 20), torch.float32, "cpu")
    assert isinstance(weight, nn.Parameter)


def test_a_class_that_is_not_known_is_freed_at_its_first_call():
    model = offload(Call(lambda x, w: x @ w, w=torch.eye(8)), device="emu", **FREE)
    memory, x = StorageWeakRef(model.w.untyped_storage()), torch.randn(2, 8)
    with torch.no_grad():
        assert torch.equal(model(x), x)
        assert memory.expired()
        assert torch.equal(model(x), x)


def test_a_weight_that_is_prepared_only_in_part_stays():
    model = Call(lambda x, w: x @ w[:5] + x @ w[1:6], w=torch.randn(8, 4))
    moved = assert_moves(model, torch.randn(2, 5), keep_weights=False)
    assert torch.equal(moved.w, model.w)


@pytest.mark.parametrize("layers", ["linear", "all"])
def test_a_tied_embedding_stays_exact(layers):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    table = model[2].weight = model[0].weight
    assert_moves(model, torch.arange(9), **NPU, layers=layers, keep_weights=False, tolerance=5e-3)
    offload(model, **NPU, layers=layers, keep_weights=False)
    assert model[0].weight is model[2].weight is table


@pytest.mark.parametrize(("dtype", "options"), [("float32", {"device": "emu"}), ("float16", NPU)])
def test_weights_that_were_not_rounded_are_saved(dtype, options):
    layers = nn.Conv2d(32, 16, (2, 3), groups=2), nn.MultiheadAttention(8, 2), nn.Linear(3, 4)
    model = nn.ModuleList(layers).to(getattr(torch, dtype), memory_format=torch.channels_last)
    expected = model.state_dict()
    found = offload(model, **options, **FREE).state_dict()
    assert {type(value) for value in found.values()} == {torch.Tensor}
    assert_close(found, expected, 0)


@pytest.mark.parametrize("compute", ["float16", "fast", "int8"])
def test_rounded_weights_can_be_read_but_not_saved(compute):
    model = network()
    expected = model[0].weight.detach()
    offload(model, device="emu:rk3588", compute=compute, **FREE)
    assert_close(model[0].weight.T[2:].clone(), expected.T[2:], 5e-3)
    offload(model.to("cpu").half().float(), device="emu", **FREE)
    with pytest.raises(RuntimeError, match=r"^0\.weight cannot be saved.*before offload"):
        model.state_dict()
    model.load_state_dict(other := network().state_dict())
    assert_close(model.state_dict(), other, 0)


def test_a_freed_weight_serves_as_a_tensor():
    model, x = network(), torch.randn(3, 20)
    values, expected = model[0].weight.detach().clone(), model(x)
    weight = offload(model, device="emu", **FREE)[0].weight
    assert weight.tolist() == weight.detach().numpy().tolist() == values.tolist()
    weight.data.mul_(2)
    assert torch.equal(weight.div_(2), values)
    assert_close(model.double()(x.double()), expected.double())
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        values.data = weight
    with pytest.raises(RuntimeError, match="cannot change its shape"):
        weight.t_()


def test_a_weight_that_torch_keeps_reading_is_not_read_back_for_ever(monkeypatch):
    def read(self, original=nm.Prepared.__getstate__):
        reads.append(self)
        return original(self)

    layer, reads = offload(nn.Linear(8, 8), device="emu", keep_weights=False), []
    monkeypatch.setattr(nm.Prepared, "__getstate__", read)
    assert len({layer.weight.sum().item() for _ in range(20)}) == 1
    assert len(reads) == 5
