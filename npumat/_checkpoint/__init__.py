"""Checkpoints in safetensors or GGUF, with quantised layers as quantised arrays."""

from npumat._checkpoint.reading import load
from npumat._checkpoint.writing import save

__all__ = ["load", "save"]
