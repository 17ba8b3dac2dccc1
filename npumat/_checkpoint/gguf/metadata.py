"""The typed values of a GGUF header. Arrays are only stepped over until they are asked for."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from npumat._checkpoint.mapped_file import MOST_HEADER_BYTES, MappedFile
from npumat._checkpoint.messages import quoted

_STRING, _ARRAY = 8, 9
#: The `struct` code of each other type.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
#: Of tensors, of keys and of arrays. The largest models have a few thousand.
MOST_ITEMS = 100_000
_MOST_NESTING = 8
_length_at = struct.Struct("<Q").unpack_from


class Cursor:
    """Reads a header from front to back. No length in it is trusted."""

    def __init__(self, file: MappedFile, position: int) -> None:
        self.file, self.position = file, position
        self._end = min(file.size, MOST_HEADER_BYTES)
        self._arrays = 0
        #: What is being read, for messages.
        self.subject = "its start"

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file.path}: the GGUF header is wrong: {self.subject} {cause}")

    def skip(self, size: int) -> int:
        """Move past that many bytes, and return where they start."""
        start, self.position = self.position, self.position + size
        if self.position > self.file.size:
            raise ValueError(
                f"{self.file.path} is truncated, or its header is wrong: it has "
                f"{self.file.size:,} bytes, but {self.subject} reaches byte {self.position:,}"
            )
        if self.position > self._end:
            raise self.error(f"makes it longer than the {MOST_HEADER_BYTES:,} bytes allowed")
        return start

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.file.memory, start)

    def text(self) -> str:
        """Bytes that are not UTF-8, as some vocabularies have, become lone surrogates."""
        start = self.skip(*_length_at(self.file.memory, self.skip(8)))
        return self.file.memory[start : self.position].decode("utf-8", "surrogateescape")

    def value(self, type: int) -> Any:
        """A value that `skip_values` has checked."""
        if type != _ARRAY:
            return self.text() if type == _STRING else self.numbers(_NUMBERS[type])[0]
        [type], [count] = self.numbers("I"), self.numbers("Q")
        if type in _NUMBERS:
            return list(self.numbers(_NUMBERS[type], count))
        return [self.value(type) for _ in range(count)]

    def skip_values(self, type: int, count: int = 1, depth: int = 0) -> None:
        if type in _NUMBERS:
            self.skip(count * struct.calcsize(_NUMBERS[type]))
            return
        if type not in (_STRING, _ARRAY):
            raise self.error(f"has the unknown type {type}")
        if depth > _MOST_NESTING:
            raise self.error("is nested too deeply")
        self.position = self.skip(8 * count)  # each starts with a length, so they need this much
        if type == _STRING:
            self._skip_strings(count)
            return
        self._arrays += count
        if self._arrays > MOST_ITEMS:
            raise self.error(f"makes more than the {MOST_ITEMS:,} arrays allowed")
        for _ in range(count):
            [inner], [length] = self.numbers("I"), self.numbers("Q")
            self.skip_values(inner, length, depth + 1)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary makes this loop most of the time that opening a model takes."""
        memory, position, last = self.file.memory, self.position, self._end - 8
        for _ in range(count):
            if position > last:
                position += 8
                break
            position += 8 + _length_at(memory, position)[0]
        self.skip(position - self.position)


class Metadata(Mapping[str, Any]):
    """Numbers, bools, str and lists of them, by key. Each is read when it is asked for."""

    def __init__(self, cursor: Cursor, count: int) -> None:
        """Takes the next `count` pairs."""
        self._file = cursor.file
        self._places: dict[str, tuple[int, int]] = {}
        for index in range(count):
            cursor.subject = f"key {index}"
            key = cursor.text()
            cursor.subject = f"the key {quoted(key)}"
            if key in self._places:
                raise cursor.error("appears twice")
            [type] = cursor.numbers("I")
            self._places[key] = type, cursor.position
            cursor.skip_values(type)

    def __getitem__(self, key: str) -> Any:
        type, position = self._places[key]
        self._file.check_unchanged()
        return Cursor(self._file, position).value(type)

    def count(self, key: str, default: int) -> int:
        """A setting that must be a whole number."""
        if key not in self._places:
            return default
        value = self[key] if self._places[key][0] in _NUMBERS else None
        if type(value) is not int or value < 0:
            raise ValueError(f"{self._file.path}: {key} must be a whole number")
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<GGUF metadata of {str(self._file.path)!r}, {len(self)} keys>"

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
