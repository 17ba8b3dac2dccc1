"""An entry of a checkpoint, before it is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from npumat._checkpoint.tensors import Tensor
from npumat._dtypes import Array
from npumat._quant import AffineArray, MXArray

Value: TypeAlias = "Array | AffineArray | MXArray"


class Recipe(NamedTuple):
    """Its name, the tensors that it uses up, and how to build it."""

    name: str
    parts: tuple[Tensor, ...]
    #: A ValueError or TypeError from it reaches the user with the file's and the entry's name.
    build: Callable[[], Value]
