"""A model that is split over files named STEM-00001-of-00003.gguf and so on."""

from __future__ import annotations

import os
import re
from pathlib import Path

from npumat._checkpoint.gguf.header import MAGIC, read_gguf
from npumat._checkpoint.gguf.metadata import Metadata
from npumat._checkpoint.mapped_file import MappedFile
from npumat._checkpoint.tensors import File

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def first_part(path: Path) -> Path:
    """`path` itself, unless it is named as a later part."""
    return _part(path, 0) if _PART.fullmatch(path.name) else path


def all_parts(given: File) -> list[File]:
    """The files of the model that `given` is a part of, or the whole of."""
    count, number = _setting(given, "split.count"), _setting(given, "split.no")
    if count <= 1:
        return [given]
    match = _PART.fullmatch(given.path.name)
    if not match or (int(match[2]), int(match[3])) != (number + 1, count) or number >= count:
        raise ValueError(
            f"{given.path} says that it is part {number + 1} of {count}, so its name must end in "
            f"-{number + 1:05}-of-{count:05}.gguf, with the other parts beside it"
        )
    total = _setting(given, "split.tensors.count")
    files = [
        given if index == number else _read_part(_part(given.path, index), (index, count, total))
        for index in range(count)
    ]
    if (found := sum(len(file.tensors) for file in files)) != total:
        raise ValueError(f"{given.path} says that its parts have {total} tensors, not {found}")
    return files


def _part(path: Path, index: int) -> Path:
    return path.with_name(_PART.sub(rf"\g<1>-{index + 1:05}-of-\3\4", path.name))


def _read_part(path: Path, expected: tuple[int, int, int]) -> File:
    if not os.path.exists(path):
        raise FileNotFoundError(f"the part {path} of a split GGUF model is missing")
    mapped = MappedFile(path)
    if mapped.memory[: len(MAGIC)] != MAGIC:
        raise ValueError(f"{path} is named as a part of a split model, but is not GGUF")
    file = read_gguf(mapped)
    if tuple(_setting(file, f"split.{k}") for k in ("no", "count", "tensors.count")) != expected:
        raise ValueError(f"{path} is not the part that its name says, or is of another model")
    return file


def _setting(file: File, key: str) -> int:
    assert isinstance(file.metadata, Metadata)
    return file.metadata.count(key, 0)
