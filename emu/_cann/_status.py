"""CANN's status codes, and short ways to refuse with them."""

from __future__ import annotations

from emu._runtime import Refusal

INVALID_PARAM = 100000
UNINITIALIZED = 100001
REPEAT_INITIALIZE = 100002
INVALID_FILE = 100003
OP_NOT_FOUND = 100024
REPEAT_FINALIZE = 100037
RT_PARAM_INVALID = 107000
INVALID_DEVICE = 107001
CONTEXT_NULL = 107002
STREAM_CONTEXT = 107003
NN_NULLPTR = 161001
NN_INVALID = 161002
UNSUPPORTED = 200006
RT_UNSUPPORTED = 207000
OUT_OF_MEMORY = 207001
NN_RUNTIME_ERROR = 361001
GE_FAILURE = 500002
INTERNAL_ERROR = 507000
EVENT_NOT_COMPLETE = 507006
SYNC_TIMEOUT = 507046
NN_INNER = 561000
NN_NO_KERNEL = 561003
NN_INNER_NULLPTR = 561103


def need(condition: object, reason: str, code: int = NN_INVALID) -> None:
    if not condition:
        raise Refusal(code, reason)


def modelled(condition: object, what: str) -> None:
    """Refuse what a real card may support but we do not model, rather than guess its result."""
    need(condition, f"the virtual runtime does not model {what}", NN_NO_KERNEL)
