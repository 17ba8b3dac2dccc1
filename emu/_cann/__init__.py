"""A virtual CANN: every function of include/acl.h, from Huawei's documents and public source.

What CANN refuses gets a status code, and a reason from aclGetRecentErrMsg. Where CANN would crash,
race or return garbage, the call fails as misuse. Queued work runs only when something waits for it.
Fresh memory holds NaN, and reading a device pointer from the host crashes, as with a card.

Precision is lost where a card loses it: cubeMathType rounds float32 to HF32 or float16, a packed
scale keeps 19 bits, a decoded int4 weight has the type of x, the older chips saturate float16,
the A2 and A3 approximate few rows of x (_few_rows.py), and early releases round sums (_dense.py).

It assumes:
- Sums are float32, in NumPy's order. HF32 has 10 bits of mantissa on every chip.
- 8.1, whose first phase is closed source, rounds the sums of 16-bit operands.
- An MX scale of 255 gives NaN, even as padding.
- A failed wait drops the queued work. A wait that passes its own time limit leaves it queued.
- Workspace sizes, and the status code of a refusal that no document gives, are our choice.

It leaves these out, and returns 561003 with a reason that says "does not model":
- formats other than ND, and casts of complex and narrow types;
- the 310P's quantised and grouped products, and the 310B's batched products and aclnnAddmm;
- quantised operands other than int8, MX, and int4 or fp4 weights;
- grouped products that are quantised, or take several tensors.

aclop knows only MatrixDiagV3. No time that it reports is a card's.
"""

from __future__ import annotations

from typing import Any

from emu._faults import Faults
from emu._runtime import Runtime
from npumat._ffi.fork import NoFork, import_module
from npumat.backend import Backend


def create_runtime(
    chip: str, faults: Faults | None = None, *, soc: str | None = None, devices: int = 1
) -> Runtime:
    """`soc`, a name as from aclrtGetSocName, makes it another chip; `devices` counts cards.

    Each card has 32 GiB, or `faults.memory` bytes.
    """
    with NoFork():
        from emu._cann._library import VirtualCann
    return VirtualCann(chip, faults, soc, devices)


def open_backend(runtime: Runtime, **options: Any) -> Backend:
    entry = import_module("ascend._entry")
    backend: Backend = entry.open_backend(None, library=runtime.lib, **options)
    return backend
