"""What the tests of npumat.torch share."""

import copy
from importlib import import_module

from tests.support import required

torch = required("torch")
nn, functional = torch.nn, torch.nn.functional
adapter = import_module("npumat.torch")
offload, report = adapter.offload, adapter.report

NPU = {"device": "emu:rk3588", "compute": "float16"}
#: It has exact float32 products, like `emu`, and takes fused attention too.
EXACT = "emu:ascend950"


class Call(nn.Module):
    """Calls a function with its inputs, and then with its parameters by name."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight))

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.named_parameters(recurse=False)))


def network():
    return nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 5, bias=False)).eval()


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_moves(model, *inputs, share=1, tolerance=1e-5, **options):
    """An offloaded copy gives the same results, and that share of its work is not torch's."""
    moved = offload(copy.deepcopy(model), **{"device": "emu", "layers": "all"} | options)
    with torch.no_grad():
        assert_close(moved(*inputs), model(*inputs), tolerance)
    table = report(moved, *inputs)
    assert table.share == share, table
    return moved
