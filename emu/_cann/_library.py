"""The whole library."""

from __future__ import annotations

from emu._cann._aclnn import Aclnn
from emu._cann._aclop import Aclop


class VirtualCann(Aclnn, Aclop):
    """Every function of include/acl.h."""

    releasing = Aclnn.releasing | Aclop.releasing
