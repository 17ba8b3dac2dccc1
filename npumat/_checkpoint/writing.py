"""`save`."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from npumat._arrays import as_array
from npumat._checkpoint.json_files import is_shape
from npumat._checkpoint.mapped_file import MOST_HEADER_BYTES
from npumat._checkpoint.npumat_format import Description, contents, describe, metadata
from npumat._checkpoint.reading import as_path
from npumat._checkpoint.tensors import TYPE_NAMES, TYPES
from npumat._dtypes import Array, name_of
from npumat._quant import QuantizedArray
from npumat._quant.packing import pack_codes, row_blocks


class _Entry(NamedTuple):
    type: str
    shape: tuple[int, ...]
    contents: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.type][1] // 8


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes arrays and quantised arrays, by name, as one safetensors file that `load` reads back.

    The file is written beside `path` and then renamed, so a failure leaves the old one whole, and
    arrays loaded from the old one stay valid.
    """
    path = as_path(path)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
    entries, descriptions = _entries(tensors)
    header: dict[str, Any] = {"__metadata__": metadata(descriptions)}
    header |= dict.fromkeys(entries)
    order = sorted(entries, key=lambda name: -TYPES[entries[name].type][1])  # keeps all aligned
    position = 0
    for name in order:
        entry = entries[name]
        offsets = [position, position := position + entry.nbytes]
        header[name] = {"dtype": entry.type, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_HEADER_BYTES:
        raise ValueError(f"tensors has too many names for one file: the header is {len(text):,} B")
    with _replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            array = np.atleast_1d(entries[name].contents())
            for block in row_blocks(array.shape, 2**22):
                file.write(np.ascontiguousarray(array[block]).view(np.uint8).data)


def _entries(tensors: Mapping[str, Any]) -> tuple[dict[str, _Entry], dict[str, Description]]:
    entries: dict[str, _Entry] = {}
    owners = {"__metadata__": "the header"}
    descriptions = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in tensors must be str, not {name!r}")
        if name.encode(errors="replace").decode() != name:
            raise ValueError(f"the name {name!r} in tensors is not valid Unicode")
        if isinstance(value, QuantizedArray):
            descriptions[name] = describe(value)
            found = {
                name + p.suffix: _Entry(p.type, p.shape, partial(contents, value, role, p))
                for role, p in descriptions[name].parts().items()
            }
        else:
            found = {name: _plain(as_array(value, f"tensors[{name!r}]"), name)}
        if not all(is_shape(list(entry.shape)) for entry in found.values()):
            raise ValueError(f"tensors[{name!r}] has more axes or elements than `load` takes")
        for key in dict.fromkeys([name, *found]):
            if key in owners:
                raise ValueError(f"tensors[{name!r}] needs the name {key!r}, as {owners[key]} does")
            owners[key] = f"tensors[{name!r}]"
        entries |= found
    return entries, descriptions


def _plain(array: Array, name: str) -> _Entry:
    type = TYPE_NAMES.get(name_of(array.dtype))
    if type is None:
        raise TypeError(f"tensors[{name!r}] is {array.dtype}, which safetensors cannot hold")
    if type != "F4":
        return _Entry(type, array.shape, lambda: array)
    if array.size % 2:
        raise ValueError(f"tensors[{name!r}] is {array.dtype}, so it needs an even size")
    pairs = array.view(np.uint8).reshape(-1, math.gcd(array.size, 4096))
    return _Entry(type, array.shape, lambda: pack_codes(pairs, "mxfp4_e2m1"))


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.safetensors")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    temporary = path.with_name(f".npumat-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:  # it names the temporary file, or none
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
