"""The work of one immediate command list. Nothing runs until it is waited for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from emu._runtime import Misuse
from emu._ze.compute_memory import Span
from npumat._dtypes import Array


class Command(NamedTuple):
    run: Callable[[], object]
    reads: dict[str, Span]
    write: Span
    kernel: object = None

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.write, *self.reads.values()


@dataclass(eq=False)
class Queue:
    synchronous: bool
    in_order: bool
    runs_kernels: bool
    pending: list[Command] = field(default_factory=list)
    #: The commands since the last barrier, which a GPU may run at the same time.
    unordered: list[Command] = field(default_factory=list)
    #: Host memory that pending commands read, as it was when they were appended.
    snapshots: list[tuple[Span, Array]] = field(default_factory=list)

    def append(self, command: Command, elsewhere: Sequence[Command]) -> None:
        """`elsewhere` is what other lists have pending."""
        for name, span in command.reads.items():
            span.check_written(name)
            if span.overlaps(command.write):
                raise Misuse(f"{name} overlaps the memory that is written")
        if any(_conflict(command, other) for other in (*self.unordered, *elsewhere)):
            raise Misuse(
                "it shares memory with an earlier command, with no barrier or wait between"
            )
        command.write.mark_written()
        self.pending.append(command)
        if not self.in_order:
            self.unordered.append(command)
        for span in command.reads.values():
            if span.allocation.kind == "host memory" and not self.synchronous:
                self.snapshots.append((span, span.data.copy()))

    def discard(self) -> None:
        self.pending, self.unordered, self.snapshots = [], [], []

    def drain(self) -> None:
        pending, snapshots = self.pending, self.snapshots
        self.discard()
        if not all(np.array_equal(span.data, before) for span, before in snapshots):
            raise Misuse("the host changed memory that a command was still to read")
        for command in pending:
            command.run()


def _conflict(one: Command, other: Command) -> bool:
    return any(map(one.write.overlaps, other.spans)) or any(map(other.write.overlaps, one.spans))
