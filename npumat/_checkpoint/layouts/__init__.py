"""The layouts in which other programs store quantised weights in safetensors."""

from npumat._checkpoint.layouts.grouping import has_codes
from npumat._checkpoint.layouts.recipes import recipes

__all__ = ["has_codes", "recipes"]
