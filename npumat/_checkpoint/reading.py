"""`load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from npumat._checkpoint import npumat_format
from npumat._checkpoint.config import Config, read_config
from npumat._checkpoint.layouts import Recipe, recognise
from npumat._checkpoint.safetensors import File, Tensor
from npumat._checkpoint.sources import model_folder, read_files

_PLAIN_TYPES = ("F16", "BF16", "F32", "F64", "I64", "BOOL")


class Checkpoint(Mapping[str, Any]):
    """Arrays by name, each read when it is asked for, and not cached."""

    def __init__(self, path: Path, recipes: dict[str, Recipe]) -> None:
        self._path = path
        self._recipes = recipes

    def __getitem__(self, name: str) -> Any:
        recipe = self._recipes[name]
        try:
            return recipe.build()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{recipe.parts[0].path}: cannot read {name!r}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self._path)!r}, {len(self)} tensors>"

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


def load(path: str | os.PathLike[str], *, raw: bool = False) -> Mapping[str, Any]:
    """The tensors of a .safetensors file, an index of shards, or a model's folder, by name.

    Files are mapped, and a tensor is read when it is asked for. Plain tensors are read-only
    ndarrays. The tensors of a quantised layer come as one AffineArray or MXArray, named and
    oriented as in the unquantised model, unless `raw`. Nothing is ever unpickled.
    """
    path = as_path(path)
    files = read_files(path)
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    owners = {} if raw else _owners(path, files, tensors)
    recipes: dict[str, Recipe] = {}
    for name, tensor in tensors.items():
        recipe = owners.get(name) or Recipe(name, (tensor,), tensor.array)
        if recipes.setdefault(recipe.name, recipe) is not recipe:
            other = recipes[recipe.name].parts[0].name
            raise ValueError(f"{tensor.path}: {name!r} and {other!r} both give {recipe.name!r}")
    return Checkpoint(path, recipes)


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a str or a path, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError("path is empty")
    return Path(os.path.expanduser(os.fsdecode(path)))


def _owners(path: Path, files: list[File], tensors: dict[str, Tensor]) -> dict[str, Recipe]:
    """For each tensor that is part of a quantised array, the recipe of that array."""
    ours = [file for file in files if npumat_format.KEY in file.metadata]
    owners = {
        part.name: recipe
        for file in ours
        for recipe in npumat_format.recipes(file)
        for part in recipe.parts
    }
    rest = {name: tensor for name, tensor in tensors.items() if name not in owners}
    # A lone file of floats may have nothing to do with the config that lies beside it.
    related = path.is_dir() or any(tensor.type not in _PLAIN_TYPES for tensor in rest.values())
    config = read_config(model_folder(path)) if related else Config()
    if config.method is None and len(ours) == len(files):
        return owners  # what was saved as plain tensors stays so
    for tensor in rest.values():
        if recipe := recognise(tensor, rest, config):
            owners.update((part.name, recipe) for part in recipe.parts)
    return owners
