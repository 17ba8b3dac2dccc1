"""One weight over several boards, through a Dask cluster. Needs the `dask` extra."""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import npumat
from npumat import _arguments as arguments
from npumat._devices.names import default_device
from npumat._devices.weight_handle import CLOSED
from npumat._dtypes import Array, DType, by_name
from npumat._engine.plan import Call, check_columns, plan
from npumat._engine.top_k import check_top_k
from npumat._ffi.handles import Closing
from npumat._kernels.selection import best_of
from npumat._lowering.batches import reshape_rows, take
from npumat._lowering.operand_types import Matrix, as_public, snapshot
from npumat._ops.numpy_calls import Layer, into

try:
    import distributed
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "npumat.dask needs Dask; install npumat's `dask` extra", name="distributed"
    ) from error

__all__ = ["Distributed", "prepare"]

_WORKER_WAIT_SECONDS = 30
_POLL_SECONDS = 0.25
_MOST_ATTEMPTS = 4
_ROWS_PER_TASK = 4096

# On a worker: the parts that are prepared on its device.
_parts: dict[str, npumat.Prepared] = {}


def prepare(
    b: Any,
    *,
    client: Any = None,
    split: str = "columns",
    bias: Any = None,
    out_dtype: Any = None,
    compute: Any = None,
    strategy: str = "auto",
    device: Any = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    activation: str | None = None,
) -> Distributed:
    """Prepare `b` [K,N] on the workers of `client` (by default the current one).

    With split="columns" each worker holds a share of b's columns; with split="rows" each holds
    all of b, and gets a share of each call's rows. `device` is opened on each worker, so by
    default a worker's own NPUMAT_DEVICE decides. The other options are `npumat.prepare`'s.
    """
    if split not in ("columns", "rows"):
        raise ValueError(f'split must be "columns" or "rows", not {split!r}')
    options = arguments.options(
        bias, out_dtype, compute, strategy, out_scale, out_zero_point, activation
    )
    device = default_device.get() if device is None else device
    return Distributed(b, client or distributed.default_client(), split, options, device)


class Distributed(Closing, Layer):
    """A weight on a cluster: `layer(a)` or `a @ layer`.

    The client keeps a copy of b, from which a lost worker's share is prepared on another. Workers
    that join later take only such shares.
    """

    def __init__(
        self, b: Any, client: Any, split: str, options: arguments.Options, device: Any
    ) -> None:
        self._integers, bias = options.integers, options.types.bias
        matrix, self._given, self._shape = arguments.operand(b, "b", True, self._integers)
        if len(self.shape) != 2:
            raise ValueError(f"b must be a matrix, not of shape {self.shape}")
        if bias is not None and len(bias.shape) > 1:
            raise ValueError(f"bias must be a scalar or a vector, not {bias.shape}")
        check_columns(self.shape, options.types)
        self._client, self._options, self._device = client, options, device
        self._by_rows = split == "rows"
        self._matrix: Matrix | None = snapshot(matrix)
        self._lock = threading.Lock()
        count, n = len(self._workers()), self.shape[1]
        self._columns = [slice(0, n)] * count if self._by_rows else _shares(n, count)
        token = uuid.uuid4().hex  # equal parts share a name, so no worker holds one twice
        self._names = [f"{token}-{columns.start}" for columns in self._columns]
        self._holders: list[str | None] = [None] * len(self._columns)
        try:
            self._run(_multiply, [])
        except BaseException:
            self.close()
            raise

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return by_name("float32" if self._given.quantized else self._given.name)

    @property
    def workers(self) -> list[str]:
        """The address of the worker that holds each part."""
        return [holder for holder in self._holders if holder]

    def __call__(self, a: Any) -> Array:
        rows, call = self._check(a)
        m = rows.shape[0]
        jobs = list(self._jobs(m))
        tasks = [(part, as_public(take(rows, block))) for part, block in jobs]
        out = np.empty((m, self.shape[1]), call.signature.dtype)
        for (part, block), result in zip(jobs, self._run(_multiply, tasks), strict=True):
            out[block, self._columns[part]] = result
        out = out.reshape(call.shape)
        return out if out.ndim else out[()]  # type: ignore[return-value, unused-ignore]

    def topk(self, a: Any, k: int) -> tuple[Array, Array]:
        """As `Prepared.topk`. Each worker sends only its best k."""
        rows, call = self._check(a)
        k, jobs = check_top_k(k, self.shape, call), list(self._jobs(rows.shape[0]))
        tasks = [(part, (as_public(take(rows, block)), k)) for part, block in jobs]
        by_block: dict[int, tuple[list[Array], list[Array]]] = {}
        for (part, block), (scores, indices) in zip(jobs, self._run(_top_k, tasks), strict=True):
            found = by_block.setdefault(block.start, ([], []))
            found[0].append(scores)
            found[1].append(indices + self._columns[part].start)
        best = zip(
            *(best_of(np.hstack(x), np.hstack(y), k) for x, y in by_block.values()), strict=True
        )
        scores, indices = (np.concatenate(x).reshape(*call.shape[:-1], k) for x in best)
        return scores, indices

    def _check(self, a: Any) -> tuple[Matrix, Call]:
        """`a` as a matrix, and the plan."""
        a, a_type, a_shape = arguments.operand(a, "a", False, self._integers)
        call = plan(self._given, self.shape, self._options.types, a_type, a_shape, None)
        return reshape_rows(a, (math.prod(a_shape[:-1]),)), call

    def _matmul(self, a: Any, out: Array | None, keywords: dict[str, Any]) -> Array:
        if keywords:
            raise TypeError(f"a weight on a cluster takes {', '.join(keywords)} when prepared")
        return into(out, self(a))

    def close(self) -> None:
        """Free the parts on the workers. Harmless when repeated."""
        matrix, self._matrix = self._matrix, None
        if matrix is not None and self._client.status == "running":
            self._client.run(_forget, self._names, on_error="ignore")

    def __del__(self) -> None:
        if getattr(self, "_holders", None) and self._matrix is not None:
            # A finaliser may run on the client's own event loop, which `close` waits for.
            threading.Thread(target=self.close, daemon=True).start()

    def _jobs(self, m: int) -> Iterator[tuple[int, slice]]:
        parts, blocks = len(self._columns), math.ceil(m / _ROWS_PER_TASK)
        if self._by_rows:
            return ((i % parts, rows) for i, rows in enumerate(_shares(m, max(blocks, parts))))
        return ((part, rows) for rows in _shares(m, blocks) for part in range(parts))

    def _run(self, function: Any, jobs: list[tuple[int, Any]]) -> list[Any]:
        """Each job's result. One whose worker is lost runs again where its part goes next."""
        results: dict[int, Any] = {}
        for _ in range(_MOST_ATTEMPTS):
            with self._lock:
                holders = self._place()
            left = [i for i, (part, _) in enumerate(jobs) if i not in results and holders[part]]
            tasks = [(holders[jobs[i][0]], self._names[jobs[i][0]], jobs[i][1]) for i in left]
            for i, result in zip(left, self._gather(function, tasks), strict=True):
                if result is None:
                    self._holders[jobs[i][0]] = None
                else:
                    results[i] = result
            if len(results) == len(jobs) and all(holders):
                return [results[i] for i in range(len(jobs))]
        raise npumat.UnavailableError(f"workers were lost {_MOST_ATTEMPTS} times in one call")

    def _place(self) -> list[str | None]:
        """Prepare each part that has no live worker, on the worker that holds the fewest."""
        matrix = self._matrix
        if matrix is None:
            raise ValueError(CLOSED)
        workers = self._workers()
        holders = [holder if holder in workers else None for holder in self._holders]
        unplaced = [part for part, holder in enumerate(holders) if holder is None]
        tasks = []
        for part in unplaced:
            holders[part] = holder = min(workers, key=holders.count)
            columns = self._columns[part]
            share = as_public(take(matrix, columns)).T
            tasks.append((holder, self._names[part], share, self._keywords(columns)))
        for part, done in zip(unplaced, self._gather(_prepare, tasks), strict=True):
            holders[part] = holders[part] if done else None
        self._holders = list(holders)
        return holders

    def _keywords(self, columns: slice) -> dict[str, Any]:
        def cut(value: Any) -> Any:
            wide = isinstance(value, np.ndarray) and value.shape == self.shape[1:]
            return value[columns] if wide else value

        return {k: cut(v) for k, v in self._options.keywords().items()} | {"device": self._device}

    def _workers(self) -> list[str]:
        if not self._client.nthreads():
            try:
                self._client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
            except TimeoutError:
                raise npumat.UnavailableError("the cluster has no worker") from None
        return sorted(self._client.nthreads())

    def _gather(self, function: Any, tasks: list[tuple[Any, ...]]) -> list[Any]:
        """Run each (worker, *arguments) there. None stands for one whose worker was lost."""
        futures = [
            self._client.submit(function, _Opaque(rest), workers=[holder], pure=False)
            for holder, *rest in tasks
        ]
        try:
            return [
                self._result(future, task[0]) for future, task in zip(futures, tasks, strict=True)
            ]
        finally:
            for future in futures:
                future.release()

    def _result(self, future: Any, holder: str) -> Any:
        # Dask would wait for ever for a pinned task whose worker has gone.
        while True:
            try:
                return future.result(timeout=_POLL_SECONDS)
            except distributed.TimeoutError:
                if holder not in self._client.nthreads():
                    return None
            except distributed.KilledWorker:
                return None


class _Opaque:
    """Arguments that Dask must not look into."""

    def __init__(self, contents: list[Any]) -> None:
        self.contents = contents


def _shares(total: int, parts: int) -> list[slice]:
    """At most `parts` non-empty slices of nearly equal length (one, if `total` is 0)."""
    parts = max(1, min(parts, total))
    return [slice(*ends) for ends in pairwise(total * i // parts for i in range(parts + 1))]


def _prepare(task: _Opaque) -> bool:
    name, b, keywords = task.contents
    if name not in _parts:
        _parts[name] = npumat.prepare(b, **keywords)
    return True


def _multiply(task: _Opaque) -> Array | None:
    name, a = task.contents
    layer = _parts.get(name)  # a worker that restarted at the same address has none
    return None if layer is None else layer(a)


def _top_k(task: _Opaque) -> tuple[Array, Array] | None:
    name, (a, k) = task.contents
    layer = _parts.get(name)
    return None if layer is None else layer.topk(a, min(k, layer.shape[1]))


def _forget(names: list[str]) -> None:
    for name in names:
        if (layer := _parts.pop(name, None)) is not None:
            layer.close()
