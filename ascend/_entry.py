"""Opens `ascend` and `ascend:N`, and lists the cards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ascend._capi import cann_version, make, start, text
from ascend._chips import Chip, chip_named
from ascend._loading import load
from npumat import DeviceError, UnavailableError
from npumat._arrays import check_options, whole_number
from npumat._ffi.fork import NoFork
from npumat._ffi.library import Library, MissingSymbolError
from npumat.backend import Backend


def open_backend(target: str | None, *, library: Library | None = None, **options: Any) -> Backend:
    memory_limit = options.pop("memory_limit", None)
    check_options("ascend", options, "memory_limit")
    if memory_limit is not None:
        whole_number(memory_limit, "memory_limit", least=1)
    if target is not None and not target.isdecimal():
        raise ValueError(f"an Ascend device is ascend or ascend:N, not ascend:{target}")
    lib = library or load()
    with NoFork():
        from ascend._backend import AscendBackend
    with _errors_as_unavailable():
        _, chip, facts = _identify(lib)
        _require_operators(lib, chip)
        return AscendBackend(lib, chip, int(target or 0), facts, memory_limit)


def survey(library: Library | None = None) -> list[dict[str, Any]]:
    """Describe every card, without opening any."""
    with _errors_as_unavailable():
        count, _, facts = _identify(library or load())
    return [{"device": f"ascend:{index}", "backend": "ascend", **facts} for index in range(count)]


@contextmanager
def _errors_as_unavailable() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise UnavailableError(
            f"CANN is installed, but opens no card; see whether `npu-smi info` does. {error}"
        ) from error


def _identify(lib: Library) -> tuple[int, Chip, dict[str, Any]]:
    """The number of cards, their chip, and the facts to show. One machine's cards are alike."""
    count = start(lib)
    if not count:
        raise UnavailableError(
            "CANN sees no card; check `npu-smi info`, ASCEND_RT_VISIBLE_DEVICES, "
            "and that /dev/davinci* can be written"
        )
    soc = text(lib, make(lib, "aclrtGetSocName"))
    chip = chip_named(soc)
    if chip is None:
        raise UnavailableError(f"npumat does not know the chip {soc!r}; a newer npumat may")
    version = cann_version(lib)
    chip = chip.under(version)
    features = [n for n in ("int8", "int4", "mx", "grouped", "matrix_diag") if getattr(chip, n)]
    facts = {"name": soc, "product": chip.product, "cann": version, "library": lib.path}
    return count, chip, {**facts, "features": [*chip.floats, *features]}


def _require_operators(lib: Library, chip: Chip) -> None:
    try:
        for name in ("aclCreateTensor", "aclnnMm"):
            getattr(lib, name)
    except MissingSymbolError as error:
        raise UnavailableError(
            f"{error}; install CANN's ops package for the {chip.product}, "
            "and source set_env.sh before Python starts"
        ) from None
