"""The commands of a product, made and checked once for each count of rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from levelzero._backend.layouts import RowPacker
from levelzero._backend.memory import Workspace
from levelzero._backend.session import Session
from levelzero._backend.tiling import Panel, Tiling, length
from levelzero._objects.command_checks import SMALL_COPY, Command, checked_copy, checked_launch
from levelzero._objects.handles import Buffer, Place
from npumat._arrays import slices
from npumat._dtypes import Array, by_name


class Step(NamedTuple):
    """One launch: pack its part of A, run the commands, and take its part of C from `sums`."""

    a_index: tuple[slice, slice]
    #: None if the step before has left those rows on the device.
    packer: RowPacker | None
    commands: Sequence[Command]
    sums: Array
    c_index: tuple[slice, slice, slice]


def plan_steps(
    session: Session,
    tiling: Tiling,
    buffers: Sequence[Buffer],
    workspace: Workspace,
    m: int,
    at_once: tuple[int, int],
) -> list[Step]:
    """The steps for `m` rows, with a buffer for each panel, and that many matrices and rows."""
    steps = []
    pairs = zip(tiling.panels, buffers, strict=True)
    for matrices, same_matrices in groupby(pairs, lambda pair: pair[0].matrices):
        panels = list(same_matrices)
        for some in slices(matrices.start, matrices.stop, at_once[0]):
            for rows in slices(0, m, at_once[1]):
                steps += [_step(session, tiling, *pair, workspace, some, rows) for pair in panels]
    return steps


def _step(
    session: Session,
    tiling: Tiling,
    panel: Panel,
    buffer: Buffer,
    workspace: Workspace,
    matrices: slice,
    rows: slice,
) -> Step:
    program, context = tiling.program, session.context
    host, device, view = workspace.host, workspace.device, workspace.view
    count, m, n = length(matrices), length(rows), length(panel.columns)
    a_bytes, c_offset = tiling.a_bytes(count, m), tiling.c_offset(count, m)
    sums = view[c_offset : c_offset + 4 * count * m * n].view(by_name(program.mode.c))
    commands: list[Command] = []
    packer = None
    if panel.columns.start == 0:
        packer = RowPacker(program, (count, m, tiling.k), view[:a_bytes])
        if device is not host:
            commands.append(checked_copy(context, device, host, a_bytes))

    # A small C goes straight to host memory: copying it would need a second wait.
    c = host if sums.nbytes <= SMALL_COPY else device
    skipped = matrices.start - panel.matrices.start
    places = zip(panel.offsets[:-1], panel.sizes, strict=True)
    b, *more = (buffer.at(offset + skipped * size) for offset, size in places)
    arguments: list[Buffer | Place | int] = [device, b, c.at(c_offset), m, tiling.k, n]
    if tiling.group:
        arguments += [*more, tiling.group]
    entry, size, grid = program.launch(m, n, count)
    commands.append(checked_launch(context, session.kernels[entry], arguments, grid, size))
    if c is not host:
        commands.append(checked_copy(context, host.at(c_offset), c.at(c_offset), sums.nbytes))
    c_index = matrices, rows, panel.columns
    return Step((matrices, rows), packer, commands, sums.reshape(count, m, n), c_index)
