"""The cost model against what the real library did, and the plans that it chooses."""

import itertools
from statistics import geometric_mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rknpu._backend.core_context import Key
from rknpu._backend.cost import BlockShape, product_seconds, run_cost, task_rows
from rknpu._backend.memory import FreeList
from rknpu._backend.planner import plan
from rknpu._backend.schedule import Rows, row_tiles, schedule
from rknpu._backend.variants import alternatives, variants
from rknpu._chips import BITS, CHIPS, KNOWN_RUNTIME, TYPES
from rknpu._objects.rules import check_info

VERSIONS = [KNOWN_RUNTIME, (1, 5, 2), (1, 6, 0), (2, 0, 0), (2, 5, 0), None]
RK3588 = CHIPS["rk3588"]
lengths = st.integers(1, 300) | st.integers(1, 200_000)


def routes_of(name, version=KNOWN_RUNTIME, limit=2**32):
    return variants(CHIPS[name], version, CHIPS[name].cores, limit)


FLOAT16, INT8, INT4 = routes_of("rk3588")


@st.composite
def any_route(draw):
    name, version = draw(st.sampled_from(list(CHIPS))), draw(st.sampled_from(VERSIONS))
    variant = draw(st.sampled_from(routes_of(name, version, 2 ** draw(st.integers(18, 32)))))
    return version, draw(st.sampled_from([variant, *dict(alternatives(variant)).values()]))


def modelled(tiling, m, n):
    queues = schedule(tiling, [Rows(0, 0, 0, m)])
    costs = [[run_cost(tiling.block, run.m) for run in queue] for queue in queues]
    _, read, sums = np.sum([cost for queue in costs for cost in queue], axis=0)
    loads = [sum(cost.seconds for cost in queue) for queue in costs]
    return product_seconds(tiling.block.chip, loads, read, sums - m * n)


def over_limit(variant, m, k, n):
    weight = k * n * BITS[variant.type.b] / 8
    limit = 30e-6 + max(m * weight / (3 * 0.925e12), weight / 31e9)
    return modelled(plan(variant, k, n), m, n) / limit


@pytest.mark.parametrize(
    ("chip", "code", "native", "heights"),
    [
        ("rk3588", 2, False, {160: 1706, 1024: 320, 1152: 256, 1664: 157, 2560: 89, 4096: 32}),
        ("rk3588", 2, True, {256: 512, 1024: 128, 2048: 64, 2560: 51}),
        ("rk3588", 1, False, {1024: 160, 1088: 135, 1536: 96, 4864: 6, 5504: 2, 8192: 8}),
        ("rk3588", 1, True, {512: 128, 1024: 64, 2048: 32}),
        ("rk3588", 10, True, {1024: 256, 2560: 102}),
        ("rk3576", 5, True, {512: 320, 1536: 106}),
        ("rk3576", 2, False, {2048: 160, 4096: 80}),
        ("rk3562", 1, False, {1024: 96, 1280: 76}),
    ],
)
def test_the_rows_of_a_task_are_those_of_librknnrt(chip, code, native, heights):
    """From the numbers of tasks that 2.3.2 made."""
    blocks = {k: BlockShape(CHIPS[chip], TYPES[code], k, 512, native) for k in heights}
    assert {k: task_rows(block) for k, block in blocks.items()} == heights


@pytest.mark.parametrize(
    ("code", "m", "k", "n", "native", "seconds"),
    [
        (2, 1, 2048, 2048, False, 390e-6),
        (2, 128, 2048, 2048, False, 634e-6),
        (2, 128, 2048, 2048, True, 797e-6),
        (2, 128, 1024, 8192, False, 3875e-6),
        (2, 128, 1024, 8192, True, 1144e-6),
        (10, 128, 2048, 2048, False, 24170e-6),
        (10, 128, 2048, 8192, True, 1110e-6),
    ],
)
def test_the_model_is_near_published_board_timings(code, m, k, n, native, seconds):
    cost = run_cost(BlockShape(RK3588, TYPES[code], k, n, native), m)
    assert cost.seconds == pytest.approx(seconds, rel=0.08)


def test_ordinary_layers_are_near_the_chips_limit():
    layers = [(2048, 2048), (4096, 4096), (11008, 4096), (1024, 8192), (4864, 896), (2560, 10240)]
    ratios = [
        over_limit(variant, m, *layer)
        for variant, layer in itertools.product((FLOAT16, INT8), layers)
        for m in (1, 7, 33, 100, 129, 300, 512, 1500)
    ]
    assert geometric_mean(ratios) < 1.3
    assert max(ratios) < 1.8


@given(any_route(), lengths, lengths, st.integers(1, 4))
def test_a_plan_covers_b_with_legal_bounded_runs(choice, k, n, count):
    version, variant = choice
    found = plan(variant, k, n, count)
    block, tile = found.block, variant.tile
    assert (found.chunks - 1) * block.k < k <= found.chunks * block.k < k + found.chunks * tile.k
    assert (found.parts - 1) * block.n < n <= found.parts * block.n < n + found.parts * tile.n
    assert block.k <= min(variant.max_k, variant.run or 2560)
    assert max(block.nbytes, 2 * found.scratch_bytes) <= variant.buffer
    assert 2 * found.rows[-1] * max(block.row_bytes) <= found.scratch_bytes
    assert found.rows[0] == 1
    assert len(found.rows) <= 13
    for m in found.rows:
        check_info(Key(0, block, (m,)).info, variant.chip, version)


@given(
    st.integers(1, 9000),
    st.integers(1, 5000),
    st.lists(st.integers(1, 1600), min_size=1, max_size=8),
)
def test_a_schedule_has_each_run_once_and_shares_them_evenly(k, n, heights):
    tiling = plan(INT8, k, n, len(heights))
    queues = schedule(tiling, [Rows(i, 0, 5 * i, m) for i, m in enumerate(heights)])
    covered = np.zeros((len(heights), tiling.parts, tiling.chunks, max(heights)), int)
    for (b, _, top, height), m, part, chunk in itertools.chain(*queues):
        assert 0 < height <= m
        assert m in tiling.rows
        covered[b, part, chunk, top - 5 * b :][:height] += 1
    for matrix, m in zip(covered, heights, strict=True):
        assert (matrix == (np.arange(max(heights)) < m)).all()
    costs = [[run_cost(tiling.block, run.m).seconds for run in queue] for queue in queues]
    assert max(map(sum, costs)) <= sum(map(sum, costs)) / 3 + 1.001 * max(map(max, costs))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 4864, 896), (700, 3072, 768), (300, 2048, 2048)])
def test_the_planners_estimate_is_that_of_the_schedule(m, k, n):
    tiling = plan(FLOAT16, k, n)
    padded = tiling.parts * tiling.block.n
    assert row_tiles(tiling, m, 1).seconds == pytest.approx(modelled(tiling, m, padded))


@pytest.mark.parametrize(
    ("m", "k", "n", "axis"),
    [(1, 2048, 2048, "part"), (1, 6000, 32, "chunk"), (1500, 64, 64, "rows"), (1, 64, 64, None)],
)
def test_cores_share_columns_or_k_or_rows(m, k, n, axis):
    firsts = [queue[0] for queue in schedule(plan(INT8, k, n), [Rows(0, 0, 0, m)])]
    differ = [x for x in ("part", "chunk", "rows") if len({getattr(r, x) for r in firsts}) == 3]
    assert (differ, len(firsts)) == (([axis], 3) if axis else ([], 1))


def test_row_major_c_is_never_wider_than_boards_have_shown_to_be_quick():
    for variant, k in itertools.product((FLOAT16, INT8), (600, 1024, 4096)):
        block = plan(variant, k, 32000).block
        assert block.native or block.n <= 2048


def test_int4_runs_are_as_long_as_the_values_prove_safe():
    b = np.full((2048, 2048), -1, np.int8)
    b[1:, 5] = -2  # its sizes add up to 4095, and 8 times that is the most that fits
    assert plan(INT4, *b.shape).block.k <= 480
    assert plan(INT4, *b.shape, values=b).block.k == 2048
    b[0, 5] = 2
    assert 480 < plan(INT4, *b.shape, values=b).block.k < 2048
    b[:, 5] = -8
    assert plan(INT4, *b.shape, values=b).block.k <= 480


@pytest.mark.parametrize(
    ("name", "version", "codes"),
    [
        ("rk3588", KNOWN_RUNTIME, [1, 2, 10]),
        ("rk3588", (1, 5, 2), [1, 2]),
        ("rk3576", KNOWN_RUNTIME, [1, 2, 5, 11]),
        ("rk3576", (2, 4, 0), [1, 2]),
        ("rk3576", None, [1, 2]),
        ("rk3562", KNOWN_RUNTIME, [1, 2]),
    ],
)
def test_only_sound_types_are_used(name, version, codes):
    found = routes_of(name, version)
    assert [variant.type.code for variant in found] == codes
    assert version == KNOWN_RUNTIME or max(variant.max_k for variant in found) == 4096


@given(st.lists(st.integers(1, 9) | st.integers(-20, -1), max_size=60))
def test_a_free_list_never_overlaps_and_merges_again(moves):
    free, taken = FreeList(40), []
    for move in moves:
        if move < 0 and taken:
            free.give(*taken.pop(move % len(taken)))
        elif move > 0:
            used = {cell for start, size in taken for cell in range(start, start + size)}
            fits = [at for at in range(41 - move) if used.isdisjoint(range(at, at + move))]
            assert free.take(move) == next(iter(fits), None)
            taken += [(at, move) for at in fits[:1]]
        assert free.unused == (not taken)
