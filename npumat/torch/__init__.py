"""PyTorch models on npumat's devices. Needs the `torch` extra."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "npumat.torch needs PyTorch; install npumat's `torch` extra", name="torch"
    ) from error

from npumat.torch import _freed, _interception, _layers, _target, _weights
from npumat.torch._grouped import grouped_matmul
from npumat.torch._linear import Linear
from npumat.torch._offload import offload
from npumat.torch._report import report

__all__ = ["Linear", "grouped_matmul", "offload", "report"]

# Pickles of offloaded models name these. They find them here, wherever their code may move.
for _stored in (
    *(_interception.Forward, _target.Target, _weights.Weights),
    *(_freed.holding, _freed.save_values, _layers.prepare_again),
):
    _stored.__module__, _stored.__qualname__ = __name__, f"_{_stored.__name__}"
    globals()[_stored.__qualname__] = _stored
