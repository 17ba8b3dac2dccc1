"""Decides which entries the tensors of safetensors files make up."""

from __future__ import annotations

from pathlib import Path

from npumat._checkpoint import layouts, npumat_format
from npumat._checkpoint.config import Config, read_config
from npumat._checkpoint.messages import quoted
from npumat._checkpoint.recipe import Recipe
from npumat._checkpoint.sources import model_folder
from npumat._checkpoint.tensors import File, Tensor


def entries(path: Path, files: list[File], raw: bool) -> dict[str, Recipe]:
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    owners = {} if raw else _owners(path, files, tensors)
    recipes: dict[str, Recipe] = {}
    for name, tensor in tensors.items():
        recipe = owners.get(name) or Recipe(name, (tensor,), tensor.array)
        if recipes.setdefault(recipe.name, recipe) is not recipe:
            other = recipes[recipe.name].parts[0].name
            raise ValueError(
                f"{tensor.path}: {quoted(name)} and {quoted(other)} both give {quoted(recipe.name)}"
            )
    return recipes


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
    has_codes = layouts.has_codes(rest.values())
    # A lone file of floats may have nothing to do with the config that lies beside it.
    related = path.is_dir() or has_codes
    config = read_config(model_folder(path), rest, has_codes=has_codes) if related else Config()
    # This key is the only mark of ModelOpt's export for ComfyUI, which may swizzle and pad.
    config = config._replace(maybe_swizzled=any("quantization_config" in x.metadata for x in files))
    if not config.parts:  # what was saved as plain tensors stays so
        saved = {name for file in ours for name in file.tensors}
        rest = {name: tensor for name, tensor in rest.items() if name not in saved}
    for recipe in layouts.recipes(rest, config):
        owners.update((part.name, recipe) for part in recipe.parts)
    return owners
