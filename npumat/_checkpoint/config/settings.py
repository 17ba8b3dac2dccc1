"""What a config says of one layer, in the same words whoever wrote it."""

from __future__ import annotations

from typing import NamedTuple

#: The scheme of a layer that no config describes.
NO_CONFIG = "no config"


class Settings(NamedTuple):
    """A tuple of sizes lists what the layer may have. An empty one leaves it to the shapes."""

    #: The ways in which the layer may be quantised. Each layout lists the schemes that it serves.
    schemes: tuple[str, ...] = (NO_CONFIG,)
    bits: tuple[int, ...] = ()
    #: None stands for one group.
    group_sizes: tuple[int | None, ...] = ()
    #: The rows and columns that share an FP8 scale.
    blocks: tuple[tuple[int, int], ...] = ()
    #: None if the config does not say.
    symmetric: bool | None = None
    #: Tensors that are optional in their layout, but which these settings call for.
    needs: tuple[str, ...] = ()
    #: Version 1 stores each zero point less one.
    gptq_version: int = 1
    #: Whether an FP8 value is its code over the scale, rather than times it.
    divides: bool = False
    #: Whether NVFP4's scales may be in cuBLAS's tiles, which their shape does not show.
    maybe_swizzled: bool = False
