"""Tensors as operands, and the grouped product's gradients."""

import pytest

import npumat as nm
from npumat.testing import assert_product
from tests.npumat.adapters.torch.support import adapter, torch


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_are_arrays(dtype):
    a = torch.randn(3, 8, requires_grad=True).to(getattr(torch, dtype))
    b = torch.randn(5, 8).to(a.dtype).T
    assert_product(nm.matmul(a, b, device="emu"), a.detach().float().numpy(), b.float().numpy())


def test_other_tensors_are_refused_by_name():
    with pytest.raises(TypeError, match=r"^b must be a dense CPU tensor.*meta"):
        nm.matmul(torch.ones(2, 2), torch.ones(2, 2, device="meta"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_grouped_gradients_equal_autograds(dtype, tolerance):
    x = torch.randn(6, 8).to(getattr(torch, dtype)).requires_grad_()
    w = torch.randn(4, 3, 8).to(x.dtype).requires_grad_()
    ids, grad = torch.tensor([2, 0, -1, 2, 1, 0]), torch.randn(6, 3).to(x.dtype)
    expected = torch.einsum("mk,mnk->mn", x, w[ids]) * (ids >= 0)[:, None]
    y = adapter.grouped_matmul(x, w, ids, device="emu")
    ours, theirs = ((z, *torch.autograd.grad(z, (x, w), grad)) for z in (y, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
