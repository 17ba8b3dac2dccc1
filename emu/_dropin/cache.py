"""Keeps built libraries between runs, and hands out only those that are whole and safe to load."""

from __future__ import annotations

import fcntl
import hashlib
import os
import pwd
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from emu._dropin.trust import exposure, exposure_on_the_way
from npumat import UnavailableError

_MODE = 0o755  # whatever the umask, nobody else may write
#: What the loader splits a list of paths at, or expands in one.
_SPECIAL = re.compile(r"[:;]|\$\{?(ORIGIN|LIB|PLATFORM)\b")


def cached_folder(
    name: str, recipe: str, files: Collection[str], build: Callable[[Path, Path], None]
) -> Path:
    """A folder that holds just `files`. If need be, `build(work, folder)` makes them in `work`.

    `recipe` is all that goes into them. The folder's own path may too, so a moved cache misses.
    """

    def folder_in(root: Path) -> Path:
        key = hashlib.sha256(repr((recipe, str(root))).encode()).hexdigest()
        return root / f"{name}-{key[:16]}"

    root = _root(lambda root: _is_sound(folder_in(root), files))
    folder = folder_in(root)
    if not _is_sound(folder, files):
        with _writing_to(root):
            scratch = tempfile.TemporaryDirectory(dir=root)
        with scratch as work:
            build(Path(work), folder)
            with _writing_to(root):
                _store(Path(work), folder, files)
    return folder


def _root(has_build: Callable[[Path], bool]) -> Path:
    """The first place that no other user can change, with its links resolved."""
    reasons: list[str] = []
    for place in _places():
        if not (
            os.environ.get("XDG_CACHE_HOME") or _is_writable(place) or has_build(place.resolve())
        ):
            reasons.append(f"{place} cannot be written to")
            continue
        with _writing_to(place):
            # Looked at again once it is made, as another user may have been quicker.
            reason = exposure_on_the_way(place) or exposure_on_the_way(_made(place))
        if reason:
            reasons.append(reason)
            continue
        root = place.resolve()
        if _SPECIAL.search(str(root)):
            raise UnavailableError(f"the loader cannot take the path {root}; set XDG_CACHE_HOME")
        if reasons:
            print(f"npumat emulate: {reasons[0]}, so the cache is in {root}", file=sys.stderr)
        return root
    why = "; ".join(dict.fromkeys(reasons)) or "HOME is not set"
    raise UnavailableError(
        f"there is no safe place for the cache ({why}); set "
        "XDG_CACHE_HOME to a folder that only you can change, such as one from `mktemp -d`"
    )


def _places() -> list[Path]:
    """None is in /tmp: once that is emptied, anyone could take a path that a program links to."""
    homes = [os.environ["HOME"]] if os.environ.get("HOME") else []
    with suppress(KeyError):  # under sudo, or in a container, HOME may be another user's
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    given = os.environ.get("XDG_CACHE_HOME")
    usual = [Path(given)] if given else [Path(home, ".cache") for home in homes[:1]]
    places = [*(base / "npumat" for base in usual), *(Path(home, ".npumat") for home in homes)]
    return [place.absolute() for place in places]


def _is_writable(folder: Path) -> bool:
    """Whether it can be written to, or made."""
    nearest = next(step for step in (folder, *folder.parents) if os.path.exists(step))
    return os.access(nearest, os.W_OK | os.X_OK)


def _made(folder: Path) -> Path:
    """`mkdir(parents=True)` would leave the mode of the folders above to the umask."""
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir(_MODE, exist_ok=True)
    return folder


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"cannot write to {folder} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
        ) from None


def _sealed(path: Path, contents: bytes) -> bytes:
    """With a checksum at the end, where the loader does not look. It holds for `path` only."""
    return contents + hashlib.sha256(os.fsencode(path) + contents).digest()


def _is_sound(folder: Path, files: Collection[str]) -> bool:
    """The loader searches the folder for every library, so an extra file spoils it too."""
    try:
        return (
            not (folder.is_symlink() or exposure(folder))
            and sorted(os.listdir(folder)) == sorted(files)
            and all(_is_intact(folder / name) for name in files)
        )
    except OSError:
        return False


def _is_intact(path: Path) -> bool:
    if not stat.S_ISREG(path.lstat().st_mode) or exposure(path):
        return False
    stored = path.read_bytes()
    return stored == _sealed(path, stored[: -hashlib.sha256().digest_size])


def _store(work: Path, folder: Path, files: Collection[str]) -> None:
    """A whole folder is moved into place, and a sound one never replaced, so builds may race."""
    new = _made(work / "sealed")
    for name in files:
        (new / name).touch(_MODE)
        (new / name).write_bytes(_sealed(folder / name, (work / name).read_bytes()))
    with _locked(folder.parent):
        if not _is_sound(folder, files):
            _discard(folder)
            with suppress(OSError):  # without a lock, another build may have got there first
                new.rename(folder)
    if not _is_sound(folder, files):
        raise UnavailableError(
            f"{folder} cannot be made safe to load from; delete it, or set XDG_CACHE_HOME to a "
            "folder on a file system that keeps owners and permissions"
        )


def _discard(path: Path) -> None:
    """It is renamed first: that works even if it is another user's, and cannot be emptied."""
    aside = path.with_name(f"discarded-{os.urandom(8).hex()}")
    with suppress(OSError):
        path.rename(aside)
        if aside.is_symlink() or not aside.is_dir():
            aside.unlink()
        else:
            shutil.rmtree(aside)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
