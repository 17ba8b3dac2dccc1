import pytest
from hypothesis import given
from hypothesis import strategies as st

from rknpu._backend.core_context import Key
from rknpu._backend.memory import FreeList
from rknpu._backend.tiling import ROWS, SCRATCH, alternatives, row_tiles, tile_matrix, variants
from rknpu._chips import CHIPS, KNOWN_RUNTIME, nbytes
from rknpu._objects.rules import check_info

VERSIONS = [KNOWN_RUNTIME, (1, 5, 2), (1, 6, 0), (2, 0, 0), (2, 5, 0), None]
lengths = st.integers(1, 300) | st.integers(1, 200_000)


def routes_of(name, version=KNOWN_RUNTIME, limit=2**32):
    return variants(CHIPS[name], version, tuple(range(CHIPS[name].cores)), limit)


@st.composite
def any_route(draw):
    name, version = draw(st.sampled_from(list(CHIPS))), draw(st.sampled_from(VERSIONS))
    variant = draw(st.sampled_from(routes_of(name, version, 2 ** draw(st.integers(18, 32)))))
    return name, version, draw(st.sampled_from([variant, *dict(alternatives(variant)).values()]))


@given(any_route(), lengths, lengths)
def test_a_plan_covers_b_with_legal_bounded_runs(choice, k, n):
    name, version, variant = choice
    found = tile_matrix(variant, k, n)
    assert (found.chunks - 1) * found.k < k <= found.chunks * found.k
    ends = [part.column + part.n for part in found.parts]
    assert [part.column for part in found.parts] == [0, *ends[:-1]]
    assert found.parts[-1].column < n <= ends[-1]
    assert found.chunks * found.k - k < found.chunks * variant.tile.k
    assert ends[-1] - n < len(found.parts) * variant.tile.n
    assert found.rows[0] == 1
    assert max(found.scratch.values()) <= variant.scratch <= SCRATCH
    for part in {part._replace(column=0) for part in found.parts}:
        assert part.core in variant.cores
        assert nbytes(found.type.c, found.rows[-1] * part.n) <= found.scratch[part.core]
        check_info(Key.of(found, part, found.rows[-1:]).info, CHIPS[name], version)
    if found.type.c == "int16":
        assert 64 * found.k < 2**15


@given(st.integers(1, 3000), st.integers(1, len(ROWS)))
def test_row_tiles_cover_m_with_little_padding(m, count):
    tiles = list(row_tiles(m, ROWS[:count]))
    assert [start for start, _, _ in tiles] == [0, *(stop for _, stop, _ in tiles[:-1])]
    assert tiles[-1][1] == m
    assert all(0 < stop - start <= size and size in ROWS[:count] for start, stop, size in tiles)
    assert sum(size for _, _, size in tiles) - m <= 64
    assert len(tiles) <= m // ROWS[count - 1] + 3


def test_cores_get_equal_shares_unless_b_is_tiny():
    int8 = routes_of("rk3588")[1]
    assert [tuple(p) for p in tile_matrix(int8, 2048, 2048).parts] == [
        (0, 0, 704),
        (1, 704, 672),
        (2, 1376, 672),
    ]
    assert len(tile_matrix(int8, 32, 96).parts) == 1


def test_native_a_and_c_are_for_wide_weights():
    int8 = routes_of("rk3588")[1]
    assert not tile_matrix(int8, 2048, 2048).native
    assert tile_matrix(int8, 1024, 8192).native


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
