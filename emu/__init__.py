"""The CPU backend, and a virtual runtime for each vendor."""

from emu._entry import CHIPS, runtime, runtime_of
from emu._faults import Faults
from emu._runtime import Runtime

__all__ = ["CHIPS", "Faults", "Runtime", "runtime", "runtime_of"]
