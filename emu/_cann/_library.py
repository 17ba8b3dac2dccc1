"""The whole library."""

from __future__ import annotations

import re

from emu._cann._aclnn import OPERATIONS, Aclnn
from emu._cann._aclop import Aclop


class VirtualCann(Aclnn, Aclop):
    """Every function of include/acl.h."""

    # A second phase that fails still uses up its executor. A wait that fails still ends the
    # queued work, unfinished, as a failed kernel does.
    releasing = frozenset(OPERATIONS) | {
        name
        for name in {*dir(Aclnn), *dir(Aclop)}
        if re.search("Destroy|Free|ResetDevice|Synchronize(Stream|Device)", name)
    }
