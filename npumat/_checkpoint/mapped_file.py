"""Opens and maps the files of a checkpoint, and notices when one changes."""

from __future__ import annotations

import mmap
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from npumat._dtypes import Array

#: The most that safetensors allows for a header. GGUF's, configs and indexes get the same.
MOST_HEADER_BYTES = 100_000_000
_SAMPLE_BYTES = 4096


def open_file(path: Path) -> BinaryIO:
    """Open a regular file, refusing a Git LFS pointer."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block
        raise ValueError(f"{path} is not a regular file")
    file = path.open("rb")
    if file.read(64).removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        file.close()
        raise ValueError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    file.seek(0)
    return file


class MappedFile:
    """A file in memory. It may be deleted or replaced, but not rewritten in place."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        with open_file(path) as file:
            self._status = os.fstat(file.fileno())
            self.size = self._status.st_size
            if self.size < 8:
                raise ValueError(f"{path} is empty or truncated: it has only {self.size} bytes")
            try:
                self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                cause = f"cannot map {self.size:,} bytes: {error.strerror}"
                raise OSError(error.errno, cause, str(path)) from None
        self._samples: dict[int, bytes] = {}

    def watch_header(self, length: int) -> None:
        """Remember both ends of the header, since a rewrite may keep the file's size and time."""
        size = min(length, _SAMPLE_BYTES)
        self._samples = {start: self.memory[start : start + size] for start in (0, length - size)}

    def view(self, start: int, stop: int) -> Array:
        """These bytes, read-only and not copied."""
        self.check_unchanged()
        return np.frombuffer(self.memory, np.uint8, stop - start, start)

    def check_unchanged(self) -> None:
        size = self.memory.size()
        if size < self.size:  # touching the missing pages would kill the process
            raise ValueError(f"{self.path} has been truncated since it was opened")
        samples = self._samples.items()
        same = size == self.size and all(self.memory[i : i + len(x)] == x for i, x in samples)
        with suppress(OSError):
            if os.path.samestat(now := os.stat(self._absolute), self._status):
                same = same and now.st_mtime_ns == self._status.st_mtime_ns
        if not same:
            raise ValueError(f"{self.path} has been changed since it was opened; load it again")
