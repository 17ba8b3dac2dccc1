"""Reads settings from JSON objects, which must agree wherever several state the same one."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from npumat._checkpoint.messages import RAW, brief, quoted

_T = TypeVar("_T")
_D = TypeVar("_D")

_ROTATION = "rotat|hadamard|quarot|spinquant|(^|_)k?rot(_|$)"
_ROTATIONS = re.compile(_ROTATION)
#: Whole values that name a rotation, under whatever key.
_ROTATION_NAMES = re.compile(r"(\w+_)?(hadamard|rotation|quarot|spinquant)", re.IGNORECASE)
#: Keys which say that the stored weights are not the whole of their layers. msmodelslim writes
#: `open_outlier` for every model, and keeps no outliers apart in the types that we read.
_CHANGES = re.compile(
    _ROTATION + "|smooth|transform(?!er)|pre_?quant_scale|flat_?quant|permut|(?<!open_)outlier"
    "|(^|_)(e|q)?l?ora(_|$)|adapter|low_?rank|svd"
)
#: Objects whose keys name layers, or groups of layers, rather than settings.
_BY_LAYER = ("dynamic", "extra_config", "quantized_layers", "config_groups")


class Statement(NamedTuple):
    """A value in a config, and where it stands."""

    path: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return f"{quoted(self.key)[1:-1]} is {brief(self.value)}"

    def refuse(self, supported: str) -> NoReturn:
        raise ValueError(
            f"{self.path}: unsupported layout: {self}, and npumat reads {supported}; {RAW}"
        )

    def reject(self, expected: str) -> NoReturn:
        key = quoted(self.key)[1:-1]
        raise ValueError(f"{self.path}: {key} must be {expected}, not {brief(self.value)}")

    def object(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else self.reject("a JSON object")

    def integer(self) -> int:
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(self.value, bool) and float(self.value).is_integer():
                return int(float(self.value))
        self.reject("an integer")

    def word(self, choices: Collection[str]) -> str:
        given = str(self.value).strip().lower().replace("_", "-")
        found = [choice for choice in choices if choice.lower().replace("_", "-") == given]
        return found[0] if found else self.refuse(", ".join(choices))

    def flag(self) -> bool:
        return self.word(("true", "false", "1", "0")) in ("true", "1")

    def group_size(self) -> tuple[int | None]:
        size = self.integer()
        if size < 1 and size != -1:
            self.reject("positive or -1")
        return (None if size == -1 else size,)

    def block(self) -> tuple[tuple[int, int]]:
        sizes = self.value.lower().split("x") if isinstance(self.value, str) else self.value
        if isinstance(sizes, list) and len(sizes) == 2:
            rows, columns = (self._replace(value=size).integer() for size in sizes)
            if min(rows, columns) > 0:
                return ((rows, columns),)
        self.reject("two positive sizes")


class Section:
    """JSON objects that describe the same layers, read whatever the letter case of their keys.

    Where a method takes `keys`, they are the spellings of one setting, with spaces between.
    """

    def __init__(self, objects: Iterable[Statement] = ()) -> None:
        self._statements: dict[str, list[Statement]] = {}
        for source in objects:
            for key, value in source.object().items():
                if value is not None:
                    found = self._statements.setdefault(key.strip().lower(), [])
                    found.append(Statement(source.path, key, value))

    def __iter__(self) -> Iterator[str]:
        return iter(self._statements)

    def stated(self, keys: str) -> list[Statement]:
        return [found for key in keys.split() for found in self._statements.get(key, ())]

    def section(self, key: str) -> Section:
        return Section(self._statements.get(key, ()))

    def overridden(self, overrides: Statement) -> Section:
        """These settings, but for those that one layer has of its own."""
        section = Section([overrides])
        section.refuse_changes()
        section._statements = self._statements | section._statements
        return section

    def read(self, keys: str, parse: Callable[[Statement], _T], default: _D) -> _T | _D:
        statements = self.stated(keys)
        values = [parse(statement) for statement in statements]
        for other, value in zip(statements, values, strict=True):
            if value is not values[0] and value != values[0]:
                contradiction(statements[0], other)
        return values[0] if values else default

    def word(self, keys: str, choices: Collection[str], default: _D) -> str | _D:
        return self.read(keys, lambda statement: statement.word(choices), default)

    def flag(self, keys: str, default: _D) -> bool | _D:
        return self.read(keys, Statement.flag, default)

    def refuse_changes(self, words: re.Pattern[str] = _CHANGES, depth: int = 3) -> None:
        """Refuses any key, known or not, that declares a rotation, a smoothing or the like."""
        for key, statements in self._statements.items():
            if "." in key or key in _BY_LAYER:  # a key with a dot is the name of a layer
                continue
            for statement in statements:
                value = statement.value
                named = isinstance(value, str) and _ROTATION_NAMES.fullmatch(value)
                if named or (words.search(key) and _is_on(value)):
                    statement.refuse("weights that need no rotation, smoothing or correction")
                items = value if isinstance(value, list) else [value]
                objects = [x for x in items if isinstance(x, dict) and _is_on(x)]
                if depth and objects:
                    inner = Section(statement._replace(value=x) for x in objects)
                    # GPTQModel's `meta` records calibration, whose smoothing only clips.
                    inner.refuse_changes(_ROTATIONS if key == "meta" else words, depth - 1)


def contradiction(first: Statement, second: Statement) -> NoReturn:
    where = "elsewhere in it" if second.path == first.path else f"in {quoted(second.path.name)}"
    raise ValueError(
        f"{first.path}: the settings contradict each other: {first}, but {where} {second}; {RAW}"
    )


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and value.get("enabled", value.get("enable", True)) is not False
    return bool(value) and str(value).strip().lower() not in ("none", "false", "0", "off")
