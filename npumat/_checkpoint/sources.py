"""Finds the files of a checkpoint: one file, the shards of an index, or a model's folder."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from npumat._checkpoint.json_files import read_json
from npumat._checkpoint.mapped_file import MappedFile
from npumat._checkpoint.messages import brief, quoted
from npumat._checkpoint.safetensors import read_safetensors
from npumat._checkpoint.tensors import File, Tensor

_INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-)(\d{1,6})(\.safetensors)", re.IGNORECASE)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def model_folder(path: Path) -> Path:
    """The folder that holds the config. In Hugging Face's cache, that is the main snapshot."""
    if not path.is_dir():
        return path.parent  # not resolved: a snapshot's files are links into another folder
    if not (path / "snapshots").is_dir() or _listing(path, ".safetensors"):
        return path
    snapshots = {child.name: child for child in (path / "snapshots").iterdir() if child.is_dir()}
    main = path / "refs" / "main"
    revision = main.read_text("ascii", "replace").strip() if main.is_file() else None
    if revision in snapshots:
        return snapshots[revision]
    if len(snapshots) != 1:
        raise ValueError(f"{path} has {len(snapshots)} snapshots and no main one; pass one of them")
    return snapshots.popitem()[1]


def read_files(path: Path) -> list[File]:
    """The checkpoint's files. No tensor name occurs in two of them."""
    if not path.is_dir():
        return _read_index(path) if path.suffix.lower() == ".json" else [read_file(path)]
    folder = model_folder(path)
    files, indexes = _listing(folder, ".safetensors"), _listing(folder, _INDEX)
    for found in (*files, *indexes):
        if found.name.lower() in ("model.safetensors", "model" + _INDEX):
            return read_files(found) if not found.is_dir() else [read_file(found)]
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one: {', '.join(map(str, indexes))}")
    if indexes:
        return _read_index(indexes[0])
    if not files:
        pickles = [found.name for found in _listing(folder, _PICKLES)]
        never = f"; {pickles[0]} is a pickle, which is never loaded" if pickles else ""
        raise FileNotFoundError(f"{folder} has no .safetensors file{never}")
    _check_shards(files)
    return _merge([read_file(found) for found in files], {})


def read_file(path: Path) -> File:
    return read_safetensors(MappedFile(path))


def _listing(folder: Path, endings: str | tuple[str, ...]) -> list[Path]:
    """Hidden files, such as the ._ companions that macOS leaves, are not part of a model."""
    names = sorted(os.listdir(folder))
    return [folder / n for n in names if n.lower().endswith(endings) and not n.startswith(".")]


def _check_shards(files: list[Path]) -> None:
    """Without an index, the shards' own names still say how many there are."""
    names = {path.name for path in files}
    for path in files:
        if match := _SHARD.fullmatch(path.name):
            stem, number, of, total, suffix = match.groups()
            first = 0 if f"{stem}{0:0{len(number)}}{of}{total}{suffix}" in names else 1
            for index in range(first, int(total) + first):
                name = f"{stem}{index:0{len(number)}}{of}{total}{suffix}"
                if name not in names:
                    raise FileNotFoundError(f"the shard {path.with_name(name)} is missing")


def _read_index(path: Path) -> list[File]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{path} is not an index: it needs a weight_map of tensors to files")
    shards = {name: _find_shard(path, name) for name in dict.fromkeys(weight_map.values())}
    files = {shard: read_file(shard) for shard in dict.fromkeys(shards.values())}
    locations = {name: shards[shard] for name, shard in weight_map.items()}
    for name, location in locations.items():
        if name not in files[location].tensors:
            raise ValueError(
                f"{path} puts tensor {quoted(name)} in {location.name}, which does not hold it"
            )
    return _merge(list(files.values()), locations)


def _find_shard(index: Path, name: str) -> Path:
    given = PureWindowsPath(name.strip())  # splits on either kind of slash
    if given.anchor or ".." in given.parts or not given.parts or not name.isprintable():
        raise ValueError(f"{index} names the shard {brief(name)}, which is not inside its folder")
    path = index.parent.joinpath(*given.parts)
    if os.path.exists(path):
        return path
    if os.path.isdir(path.parent):
        alike = [p for p in path.parent.iterdir() if p.name.lower() == path.name.lower()]
        if len(alike) == 1 and alike[0].exists():
            return alike[0]
    raise FileNotFoundError(f"the shard {path} is missing; {index.name} names it")


def _merge(files: list[File], locations: dict[str, Path]) -> list[File]:
    """Where two files hold one name, the index decides."""
    seen: dict[str, Tensor] = {}
    for file in files:
        for name, tensor in list(file.tensors.items()):
            if locations.get(name, file.path) != file.path:
                del file.tensors[name]
            elif seen.setdefault(name, tensor) is not tensor:
                raise ValueError(
                    f"tensor {quoted(name)} is in both {seen[name].path} and {file.path}; "
                    "pass one file or an index"
                )
    return files
