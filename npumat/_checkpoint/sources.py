"""Finds the files of a checkpoint: one file, the shards of an index, or a model's folder."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from npumat._checkpoint.gguf.header import MAGIC, read_gguf
from npumat._checkpoint.gguf.split import all_parts, first_part
from npumat._checkpoint.json_files import read_json
from npumat._checkpoint.mapped_file import MappedFile
from npumat._checkpoint.messages import brief, quoted
from npumat._checkpoint.safetensors import read_safetensors
from npumat._checkpoint.tensors import File, Tensor

_MAIN, _INDEX = "model.safetensors", ".safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-)(\d{1,6})(\.safetensors)", re.IGNORECASE)
_OTHER_MODELS = {
    (".bin", ".pt", ".pth", ".ckpt", ".pkl"): "a pickle, which is never loaded",
    (".onnx",): "an ONNX model, which npumat does not read",
}
#: The most files that a message names, and the longest path in an index.
_LISTED, _LONGEST_PATH = 8, 255


def model_folder(path: Path) -> Path:
    """The folder that holds the config. In Hugging Face's cache, that is the main snapshot."""
    if not path.is_dir():
        return path.parent  # not resolved: a snapshot's files are links into another folder
    if not (path / "snapshots").is_dir() or _listing(path, (".safetensors", ".gguf")):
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
    """The checkpoint's files, all safetensors or all GGUF. No tensor name occurs in two of them."""
    if path.is_dir():
        return _read_folder(model_folder(path))
    if path.suffix.lower() == ".json":
        return _read_index(path, _weight_map(path))
    file = MappedFile(path)
    if file.memory[: len(MAGIC)] == MAGIC:  # whatever its name: Ollama's have no extension
        return _merge(all_parts(read_gguf(file)), {})
    return [read_safetensors(file)]


def _read_folder(folder: Path) -> list[File]:
    files, indexes = _listing(folder, ".safetensors"), _listing(folder, _INDEX)
    main = [path for path in files if path.name.lower() == _MAIN]
    indexes = [path for path in indexes if path.name.lower() == f"model{_INDEX}"] or (
        [] if main else indexes
    )
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one: {_names(indexes)}")
    if indexes:
        weight_map = _weight_map(indexes[0])
        # An index that does not name the main file is left over from before shards were joined.
        shards = {PureWindowsPath(name.strip().lower()).parts for name in set(weight_map.values())}
        if not main or (_MAIN,) in shards:
            return _read_index(indexes[0], weight_map)
    if not files:
        return read_files(_only_gguf(folder))
    files = main[:1] or files
    _check_shards(files)
    return _merge([_read_shard(path) for path in files], {})


def _only_gguf(folder: Path) -> Path:
    models = {first_part(path): path for path in _listing(folder, ".gguf")}
    if len(models) > 1:
        raise ValueError(f"{folder} has several GGUF models; pass one: {_names(list(models))}")
    for path in models.values():
        if path.is_dir():
            raise ValueError(f"{path} is not a regular file")
        return path
    others = [
        f"; {quoted(found[0].name)} is {kind}"
        for endings, kind in _OTHER_MODELS.items()
        if (found := _listing(folder, endings))
    ]
    raise FileNotFoundError(f"{folder} has no .safetensors file and no .gguf{''.join(others)}")


def _read_shard(path: Path) -> File:
    return read_safetensors(MappedFile(path))


def _names(paths: list[Path]) -> str:
    return ", ".join(
        [quoted(path.name) for path in paths[:_LISTED]] + ["..."] * (len(paths) > _LISTED)
    )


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


def _weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{path} is not an index: it needs a weight_map of tensors to files")
    return weight_map


def _read_index(path: Path, weight_map: dict[str, str]) -> list[File]:
    shards = {name: _find_shard(path, name) for name in dict.fromkeys(weight_map.values())}
    files = {shard: _read_shard(shard) for shard in dict.fromkeys(shards.values())}
    locations = {name: shards[shard] for name, shard in weight_map.items()}
    for name, location in locations.items():
        if name not in files[location].tensors:
            raise ValueError(
                f"{path} puts tensor {quoted(name)} in {location.name}, which does not hold it"
            )
    return _merge(list(files.values()), locations)


def _find_shard(index: Path, name: str) -> Path:
    given = PureWindowsPath(name.strip())  # splits on either kind of slash
    plausible = name.isprintable() and len(name) <= _LONGEST_PATH
    if given.anchor or ".." in given.parts or not given.parts or not plausible:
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
