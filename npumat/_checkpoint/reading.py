"""`load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from npumat._checkpoint.entries import entries
from npumat._checkpoint.gguf.entries import gguf_entries
from npumat._checkpoint.gguf.metadata import Metadata
from npumat._checkpoint.messages import quoted
from npumat._checkpoint.recipe import Recipe
from npumat._checkpoint.sources import read_files


class Checkpoint(Mapping[str, Any]):
    """Arrays by name, each read when it is asked for, and not cached."""

    def __init__(self, path: Path, recipes: dict[str, Recipe], metadata: Mapping[str, Any]) -> None:
        self._path = path
        self._recipes = recipes
        self._metadata = metadata

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The keys of a GGUF header, or safetensors' `__metadata__`. The first file's win."""
        return self._metadata

    def __getitem__(self, name: str) -> Any:
        recipe = self._recipes[name]
        try:
            return recipe.build()
        except (TypeError, ValueError) as error:
            path = recipe.parts[0].path
            raise ValueError(f"{path}: cannot read {quoted(name)}: {error}") from None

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


def load(path: str | os.PathLike[str], *, raw: bool = False) -> Checkpoint:
    """The tensors of a GGUF or safetensors file, an index of shards, or a model's folder, by name.

    Files are mapped, and a tensor is read when it is asked for. Plain tensors are read-only
    ndarrays. The tensors of a quantised layer come as one AffineArray or MXArray, named and
    oriented as in the unquantised model, unless `raw`. Nothing is ever unpickled.
    """
    path = as_path(path)
    files = read_files(path)
    if files and isinstance(files[0].metadata, Metadata):
        return Checkpoint(path, gguf_entries(files, raw), files[0].metadata)
    metadata = {key: text for file in reversed(files) for key, text in file.metadata.items()}
    return Checkpoint(path, entries(path, files, raw), MappingProxyType(metadata))


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a str or a path, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError("path is empty")
    return Path(os.path.expanduser(os.fsdecode(path)))
