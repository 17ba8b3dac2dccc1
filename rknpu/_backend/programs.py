"""Turns a product's schedule into the dispatcher's program, on contexts that are ready for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rknpu._backend.allocation import Allocation
from rknpu._backend.cache import Cache
from rknpu._backend.core_context import CoreContext, overlaps
from rknpu._backend.schedule import Rows, Run, schedule
from rknpu._host.dispatch import Job, Program

_LEAST_SIZE = 8


class Product(NamedTuple):
    """A program, and what running it once adds to the accounts."""

    program: Program
    contexts: list[CoreContext]
    #: (core, count).
    runs: list[tuple[int, int]]
    #: Of A and C.
    synced_bytes: int

    @property
    def size(self) -> int:
        """In runs. Any program takes as much memory as a few."""
        return max(sum(count for _, count in self.runs), _LEAST_SIZE)


class Span(NamedTuple):
    """The blocks of each matrix that a product uses: its first `chunks`, in some of its parts."""

    chunks: int
    first_part: int
    parts: int


def build(cache: Cache, allocation: Allocation, span: Span, products: Sequence[Rows]) -> Product:
    """It is valid until the cache closes a context."""
    tiling = allocation.tiling._replace(chunks=span.chunks, parts=span.parts)
    queues = dict(zip(cache.cores, schedule(tiling, products), strict=False))
    contexts = {
        core: {m: cache.context(tiling, core, m) for m in dict.fromkeys(run.m for run in runs)}
        for core, runs in queues.items()
    }
    used = [(m, context) for by_m in contexts.values() for m, context in by_m.items()]
    several = any(len(runs) > 1 for runs in queues.values())
    overlapped = several and any(overlaps(tiling.block, m) for m, _ in used)
    slots = min(len(context.scratch) for _, context in used) if overlapped else 1
    jobs = [_jobs(allocation, span, runs, contexts[core], slots) for core, runs in queues.items()]
    rows = sum(run.m for runs in queues.values() for run in runs)
    return Product(
        Program(jobs, slots),
        [context for _, context in used],
        [(core, len(runs)) for core, runs in queues.items()],
        rows * sum(tiling.block.row_bytes),
    )


def _jobs(
    allocation: Allocation,
    span: Span,
    runs: list[Run],
    contexts: dict[int, CoreContext],
    slots: int,
) -> list[Job]:
    shape, chunks, jobs = allocation.tiling.block, span.chunks, []
    aside = True  # for as long as the queue is finishing a tile that another queue began
    for index, ((b, a, top, rows), m, part, chunk) in enumerate(runs):
        context, block = contexts[m], allocation.block(b, span.first_part + part, chunk)
        if block not in context.blocks:
            context.attach(block)
        buffers, before, after = context.slots[m][index % slots]
        calls = *before, block.binds[context], *after
        aside, add, last = aside and chunk > 0, index > 0 and chunk > 0, chunk == chunks - 1
        start, column = chunk * shape.k, part * shape.n
        jobs.append(Job(a, top, rows, start, column, add, aside, last, buffers, calls))
    return jobs
