"""Host kernels. Each is C where that was built, with a NumPy twin that gives the same answers."""

from npumat._kernels.loader import describe, forced, instruction_sets

__all__ = ["describe", "forced", "instruction_sets"]
