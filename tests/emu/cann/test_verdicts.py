"""The virtual first phase, against the verdicts of Huawei's own."""

import json
import re
from contextlib import ExitStack
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.emu.cann.card import CODES, Failed
from tests.support import DATA

FUNCTIONS = json.loads((DATA / "ascend" / "abi.json").read_text())["functions"]
VERDICTS = json.loads((DATA / "ascend" / "first_phase.json").read_text())


def tensor(card, text):
    """A tensor such as "float16[64,24]T". The first phase reads no data, so it has none."""
    name, sizes, transposed = re.fullmatch(r"(\w+)\[(.*)\](T?)", text).groups()
    shape = [int(size) for size in sizes.split(",")]
    stored = [*shape[:-2], *shape[:-3:-1]] if transposed else shape
    strides = [int(np.prod(stored[axis + 1 :])) for axis in range(len(stored))]
    if transposed:
        strides[-2:] = strides[:-3:-1]
    code = CODES[np.dtype(getattr(ml_dtypes, name, name))]
    return card.describe(card.ffi.NULL, shape, code, strides)


def status(card, call):
    """What the virtual first phase returns for a recorded call."""
    names = [name for _, name in FUNCTIONS[f"{call['op']}GetWorkspaceSize"]["params"][:-2]]
    assert set(call["args"]) <= set(names)
    with ExitStack() as owned:

        def argument(value):
            if isinstance(value, str):
                value = tensor(card, value)
                owned.callback(card.aclDestroyTensor, value)
            elif isinstance(value, list):
                value = card.lib.aclCreateTensorList([tensor(card, x) for x in value], len(value))
                owned.callback(card.aclDestroyTensorList, value)
            return value

        arguments = [argument(call["args"].get(name)) for name in names]
        try:
            _, executor = card.plan(call["op"].removeprefix("aclnn"), *arguments)
        except Failed as failure:
            return failure.code
        card.aclDestroyAclOpExecutor(executor)
        return 0


@pytest.mark.parametrize("verdict", ["accepted", "refused"])
def test_it_agrees_with_huaweis_first_phase(open_card, verdict):
    card = cache(lambda soc, release: open_card(version=release, soc=soc))
    for call in VERDICTS[verdict]:
        for release, code in call["status"].items():
            if verdict == "accepted" or code:  # of other calls, it may refuse more than CANN
                ours = status(card(call["soc"], release), call)
                assert bool(ours) == bool(code), (call, release)
