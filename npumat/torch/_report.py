"""`report`: runs a model once, and tells where each layer's products ran."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from npumat.torch._journal import TORCH, Journal, current, keeping
from npumat.torch._layers import obstacle
from npumat.torch._offload import check_model
from npumat.torch._weights import weights_of, why_skipped


class Row(NamedTuple):
    """The products of one layer that took one route."""

    layer: str
    #: A device's name, or "torch".
    device: str
    multiply_adds: int
    #: What the layer's weights take there.
    bytes: int
    #: As `npumat.explain` gives it; None in torch.
    route: str | None
    #: Why it stayed in torch; None on a device.
    reason: str | None


@dataclass(frozen=True, repr=False)
class Report:
    rows: tuple[Row, ...]
    _emulated: frozenset[str]

    @property
    def shares(self) -> dict[str, float]:
        """The part of all multiply-adds that each device, and "torch", has done."""
        counts: Counter[str] = Counter()
        for row in self.rows:
            counts[row.device] += row.multiply_adds
        return {device: count / (counts.total() or 1) for device, count in counts.most_common()}

    @property
    def share(self) -> float:
        """The part that torch has not done."""
        return 1 - self.shares.get(TORCH, 0) if self.rows else 0

    def __repr__(self) -> str:
        table = [("layer", "device", "multiply-adds", "bytes", "route, or why it is left in torch")]
        for layer, device, count, size, route, reason in self.rows:
            table.append(
                (layer or "(model)", device, f"{count:,}", f"{size:,}", route or reason or "")
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "{:<%d}  {:<%d}  {:>%d}  {:>%d}  {}" % tuple(widths[:4])  # noqa: UP031
        shares = ", ".join(
            f"{share:.2%} on {device}{' (emulated)' * (device in self._emulated)}"
            for device, share in self.shares.items()
        )
        total = f"{sum(row.multiply_adds for row in self.rows):,} multiply-adds"
        summary = f"total: {total}, {self.share:.2%} offloaded{': ' * bool(shares)}{shares}"
        return "\n".join([*(line.format(*cells) for cells in table), summary])


class _NoTracker:
    """The counter's own tracker of modules hooks all models, and fails on views of parameters."""

    parents = ("Global",)

    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...


def report(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` once, without gradients, and tell where its products ran."""
    from torch.utils.flop_counter import FlopCounterMode  # which is slow to import

    check_model(model)
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    counter = FlopCounterMode(display=False, custom_mapping=_uncounted())
    counter.mod_tracker = _NoTracker()
    journal = Journal(model, lambda: counter.get_total_flops() // 2)
    names = {module: name for name, module in model.named_modules()}
    with ExitStack() as hooks:
        for module in (x for x in names if not isinstance(x, torch.jit.ScriptModule)):
            enter, leave = partial(_enter, journal), partial(_leave, journal)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        # Any function mode turns off torch's fused layers, whose work the counter would miss.
        with torch.no_grad(), keeping(journal), torch.overrides.BaseTorchFunctionMode(), counter:
            model(*args, **kwargs)
            journal.add_torch()
    offloaded, rows = any(map(weights_of, names)), []
    for key, count in journal.multiply_adds.items():
        module, device, text = key
        if device == TORCH:
            size = sum(x.nbytes for x in module.parameters(recurse=False) if x.ndim > 1)
            route, reason = None, text or _reason(module, offloaded)
        else:
            size, route, reason = sum(x.nbytes for x in journal.weights[key]), text, None
        rows.append(Row(names[module], device, count, size, route, reason))
    return Report(tuple(rows), frozenset(journal.emulated - {"emu"}))


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _enter(journal: Journal, module: nn.Module, *_: Any) -> None:
    if current() is journal:  # other threads may call the model meanwhile
        journal.add_torch()
        journal.modules.append(module)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _leave(journal: Journal, module: nn.Module, *_: Any) -> None:
    if current() is journal and journal.modules[-1] is module and len(journal.modules) > 1:
        journal.add_torch()
        journal.modules.pop()


def _reason(module: nn.Module, offloaded: bool) -> str:
    """For products that npumat was never asked for."""
    if reason := why_skipped(module):
        return reason
    if weights_of(module):
        return "npumat has no product for this operation"
    if type(module) is nn.Linear:
        return obstacle(module) or "it has not been offloaded"
    kind = f"{type(module).__name__} is no plain nn.Linear"
    return f'{kind}; see layers="all"' if offloaded else f"it has not been offloaded, and {kind}"


def _uncounted() -> dict[Any, Any]:
    """Formulas for the CPU's operators that the counter lacks. They get shapes."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))

    def recurrent(x: Any, input_weight: Any, hidden_weight: Any, *_: Any, **__: Any) -> int:
        return int(2 * math.prod(x[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight)))

    def experts(rows: Any, weights: Any, *_: Any, **__: Any) -> int:
        return int(2 * math.prod(rows) * weights[-1])

    def bilinear(x: Any, weight: Any, *_: Any, **__: Any) -> int:
        return int(2 * math.prod(x[:-1]) * math.prod(weight))

    formulas = {
        "_scaled_dot_product_flash_attention_for_cpu": attention,
        "mkldnn_rnn_layer": recurrent,
        "_grouped_mm": experts,
        "_trilinear": bilinear,
        "mv": lambda matrix, *_, **__: 2 * math.prod(matrix),
        "addmv": lambda _vector, matrix, *_, **__: 2 * math.prod(matrix),
    }
    operators = torch.ops.aten
    return {getattr(operators, x): count for x, count in formulas.items() if hasattr(operators, x)}
