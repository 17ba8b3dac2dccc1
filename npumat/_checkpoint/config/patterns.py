"""Matches a config's regular expressions against the names of layers, in bounded time.

`re` backtracks and cannot be stopped, so `(.*)*x` from a file would hang it. Here all the positions
that a pattern may have reached advance together, as the bits of an integer.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from npumat._checkpoint.config.section import Statement
from npumat._checkpoint.messages import quoted

_T = TypeVar("_T")

_LONGEST_NAME = 400
_MOST_STEPS = 200_000
_DEEPEST = 30
_TOKEN = re.compile(
    r"""(?P<test> [$^] | \\[AZbB] | \(\?<[=!] (?:\\.|[^\\(){*+?])* \) )
      | (?P<flags> \(\?[aisu]+\) )
      | (?P<open> \( (?:\?[:=!] | \?P<\w+>)? (?!\?) )
      | (?P<repeat> (?:[*+?] | \{(?:\d+|\d*,\d*)\}) \?? (?!\+) )
      | (?P<end> [|)] )
      | (?P<character> \[\^?\]?(?:\\.|[^\]\\])*\] | \\[^0-9xuUN] | [^\\(*+?] )
      | (?P<other> . )""",
    re.VERBOSE | re.DOTALL,
)
_ONE_NAME = re.compile(r"\^?((?:\w|\\\.)+)\$")


class _Subject:
    """The name being matched, and what has been spent on it."""

    def __init__(self, name: str) -> None:
        self.name, self.steps = name, 0
        self._places: dict[re.Pattern[str], int] = {}

    def places(self, atom: re.Pattern[str]) -> int:
        """The positions at which one character or test matches."""
        if atom not in self._places:
            self._places[atom] = sum(1 << found.start() for found in atom.finditer(self.name))
        return self._places[atom]

    def advance(self, step: _Step, positions: int) -> int:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise TimeoutError
        return step(self, positions) if positions else 0


#: From the positions where a part of a pattern may start, those where it may end.
_Step = Callable[[_Subject, int], int]


class Rules(Generic[_T]):
    """Values by pattern, in order. A pattern matches from a name's start, unless `anywhere`."""

    def __init__(self, rules: Iterable[tuple[Statement, _T]], *, anywhere: bool = False) -> None:
        self._anywhere = anywhere
        # A mixture of experts can have a rule for each of thousands of layers.
        self._by_name: dict[str, list[tuple[int, _T]]] = {}
        self._patterns: list[tuple[int, _T, Statement, re.Pattern[str] | _Step]] = []
        for rank, (pattern, value) in enumerate(rules):
            one = _ONE_NAME.fullmatch(pattern.value)
            if one and (pattern.value.startswith("^") or not anywhere):
                self._by_name.setdefault(one[1].replace("\\", ""), []).append((rank, value))
            else:
                self._patterns.append((rank, value, pattern, _compile(pattern)))

    def matching(self, name: str) -> list[_T]:
        if self._patterns and len(name) > _LONGEST_NAME:
            raise ValueError("its name is too long to match against the config's patterns")
        found, subject = list(self._by_name.get(name, ())), _Subject(name)
        starts = (2 << len(name)) - 1 if self._anywhere else 1
        for rank, value, pattern, compiled in self._patterns:
            if isinstance(compiled, re.Pattern):
                matches = bool(compiled.search(name) if self._anywhere else compiled.match(name))
            else:
                try:
                    matches = bool(subject.advance(compiled, starts))
                except TimeoutError:
                    raise _bad(pattern, "takes too long to match") from None
            if matches:
                found.append((rank, value))
        return [value for _, value in sorted(found, key=lambda rule: rule[0])]


def _bad(pattern: Statement, fault: str) -> ValueError:
    return ValueError(
        f"{pattern.path}: the pattern {quoted(pattern.value)} in {pattern.key} {fault}"
    )


def _compile(pattern: Statement) -> re.Pattern[str] | _Step:
    text = pattern.value
    try:
        compiled = re.compile(text)
    except (re.error, ValueError, OverflowError, RecursionError, Warning) as error:
        raise _bad(pattern, f"is not a regular expression: {quoted(str(error))}") from None
    if "(" not in text and sum(map(text.removesuffix(".*").count, "*+?{")) <= 1:
        return compiled  # with one repeat, backtracking is harmless
    tokens = [(str(found.lastgroup), found[0]) for found in _TOKEN.finditer(text)]
    try:
        return _group([("end", ")"), *reversed(tokens)], compiled.flags, 0)
    except (ValueError, re.error):
        raise _bad(pattern, "has syntax that npumat does not match") from None


def _group(tokens: list[tuple[str, str]], flags: int, depth: int) -> _Step:
    """Takes tokens from the end of the list, up to the one that closes this group."""
    branches: list[list[_Step]] = [[]]
    while True:
        kind, text = tokens.pop()
        steps = branches[-1]
        if kind == "other" or depth > _DEEPEST:
            raise ValueError
        if kind in ("character", "test"):
            steps.append(_atom(re.compile(text, flags), width=int(kind == "character")))
        elif kind == "open":
            inner = _group(tokens, flags, depth + 1)
            steps.append(_ahead(inner, text == "(?=") if text in ("(?=", "(?!") else inner)
        elif kind == "repeat":
            steps.append(_repeat(steps.pop(), text))
        elif text == "|":
            branches.append([])
        elif text == ")":
            return _either(branches)


def _atom(atom: re.Pattern[str], width: int) -> _Step:
    return lambda subject, positions: (positions & subject.places(atom)) << width


def _either(branches: list[list[_Step]]) -> _Step:
    def step(subject: _Subject, starts: int) -> int:
        ends = 0
        for branch in branches:
            positions = starts
            for part in branch:
                if not (positions := subject.advance(part, positions)):
                    break
            ends |= positions
        return ends

    return step


def _ahead(inner: _Step, wanted: bool) -> _Step:
    def step(subject: _Subject, positions: int) -> int:
        each = (positions & 1 << index for index in range(positions.bit_length()))
        return sum(one for one in each if one and bool(subject.advance(inner, one)) == wanted)

    return step


def _repeat(inner: _Step, quantifier: str) -> _Step:
    bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(quantifier[0]) or quantifier.strip("{}?")
    first, last = bounds.partition(",")[0], bounds.rpartition(",")[2]
    least = int(first or 0)
    spare = int(last) - least if last else _LONGEST_NAME

    def step(subject: _Subject, positions: int) -> int:
        for _ in range(least):
            positions = subject.advance(inner, positions)
        ends = positions
        for _ in range(spare):
            if not (positions := subject.advance(inner, positions) & ~ends):
                break
            ends |= positions
        return ends

    return step
