"""The benchmark's rows, checks and wording, at small sizes. Nothing here asserts a time."""

import json
import math
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from benchmarks import data, ggml_library, harness, headline, limits, rotation
from benchmarks.__main__ import main
from benchmarks.report import markdown

SIZE = 512
EXACT = rotation.Tolerance(1e-5, 1e-5, 1e-5)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(headline, "SIZE", SIZE)
    monkeypatch.setattr(rotation, "uncached_bytes", lambda: 3 * SIZE * SIZE)
    monkeypatch.setattr(harness, "settle", lambda: None)
    monkeypatch.setattr(harness, "_burst", lambda call: (call(), harness.Timing(1, 1))[1])
    monkeypatch.setattr(limits.Limits, "sample", lambda self: None)


def absent():
    raise ImportError("absent")


def numpy_contender(w, seen=None, factor=1):
    def product(shift, a):
        if seen is not None:
            seen.append(shift)
        return factor * a @ rotation.shifted(w, shift).T

    return rotation.in_turn(lambda shift: partial(product, shift))


def race(m, ours, **peers):
    w = data.normal(64, SIZE)
    others = {name: make(w) for name, make in peers.items()}
    return rotation.race(m, w, ours(w), others, EXACT, "float32")


def report(rows):
    return markdown({"machine": {}, "limits": [], "rows": rows, "headline": headline.summary(rows)})


def headline_rows():
    """Half at a ratio of 0.25, and half at 1."""
    rows = []
    for i, case in enumerate(headline.cases()):
        found = harness.Measured(4 ** (i % 2), {"peer": 4, "slower": 9})
        rows.append(harness.run(case._replace(build=lambda _, found=found: found), 1))
    return rows


def test_weights_outgrow_the_cache():
    assert limits.uncached_bytes() >= max(160 << 20, min(4 * limits.cache_bytes(), 1 << 30))


@pytest.mark.parametrize("m", [1, rotation.FEW_ROWS + 1])
def test_every_copy_is_read_before_any_is_read_again(m):
    seen = []
    entry = race(m, partial(numpy_contender, seen=seen), peer=numpy_contender)
    copies = rotation.uncached_bytes() // entry.work.weight_bytes
    seen.clear()
    for _ in range(2 * copies // entry.products):
        entry.ours()
    assert sorted(seen[:copies]) == list(range(copies))
    assert seen[copies:] == seen[:copies]


def test_a_wrong_peer_is_left_out_and_named():
    entry = race(1, numpy_contender, good=numpy_contender, bad=partial(numpy_contender, factor=2))
    found = harness.race(entry, 1)
    assert list(found.peers) == ["good"]
    assert found.notes == {"left out as less accurate": "bad"}


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_our_wrong_result_stops_the_run(factor):
    entry = race(1, partial(numpy_contender, factor=factor), peer=numpy_contender)
    with pytest.raises(AssertionError, match="npumat has relative errors"):
        harness.race(entry, 1)


def test_contenders_take_turns_and_only_a_hopeless_peer_drops_out(monkeypatch):
    turns, seconds = [], {"npumat": 9, "quick": 1, "near": 2, "slow": 4}

    def burst(name):
        turns.append(name)
        return harness.Timing(seconds[name], 1)

    monkeypatch.setattr(harness, "_burst", burst)
    harness.best_times({name: name for name in seconds}, 3, peers=list(seconds)[1:])
    assert turns == [*seconds, *seconds, "npumat", "quick", "near"]


def test_the_limit_is_the_slower_of_reading_and_arithmetic_beside_the_row():
    measured = limits.Limits()
    measured.samples = [{"read": 1e3 * x, "int8": 1e4 * x} for x in (9, 1, 0.5)]
    assert measured.least_time(harness.Work(2, 10, "int8")) == (2, "read")
    assert measured.least_time(harness.Work(2, 50, "int8")) == (5, "int8")


def test_the_mean_says_what_it_is_a_mean_of(monkeypatch):
    monkeypatch.setattr(headline, "PEERS", ())
    text = report(headline_rows())
    assert "geometric mean of these 20 ratios" in text
    assert text.endswith("is 0.50. The target of 0.8 is met.")


def test_part_of_the_table_is_not_the_headline(monkeypatch):
    monkeypatch.setattr(headline, "PEERS", ())
    assert "NOT the headline: only 3 of the 20 rows" in report(headline_rows()[:3])


def test_a_peer_short_of_cores_spoils_the_headline(monkeypatch):
    monkeypatch.setattr(headline, "PEERS", ())
    rows = headline_rows()
    rows[0]["cores"] = {"peer": 0.5}
    assert "NOT the headline: the peer left cores unused in 1 of the rows" in report(rows)


def test_without_ggml_the_mean_is_not_the_headline(monkeypatch):
    monkeypatch.setattr(headline, "PEERS", [(*headline.PEERS[0][:2], absent)])
    text = report(headline_rows())
    assert "NOT the headline: ggml is missing (pip install llama-cpp-python)." in text


def test_the_command_skips_rows_that_have_no_peer(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(ggml_library, "load", absent)
    monkeypatch.setattr(headline, "PEERS", [(*headline.PEERS[0][:2], absent)])
    assert main(["--only", "fast MXFP4", "--json", str(tmp_path / "all.json")]) == 0
    assert "There is no headline: ggml is missing" in capsys.readouterr().out
    rows = json.loads((tmp_path / "all.json").read_text())["rows"]
    assert [row["skipped"] for row in rows] == ["absent"] * 4


@pytest.mark.parametrize("index", range(0, 20, 2))
def test_installed_peers_compute_the_same_product(index):
    """The peers are optional, and so is this test, even under NPUMAT_REQUIRE_ALL."""
    with ExitStack() as stack:
        try:
            entry = list(headline.cases())[index].build(stack)
        except ImportError as error:
            pytest.skip(str(error))
        found = harness.race(entry, 1)
    assert found.peers.keys() == entry.peers.keys()
    assert all(math.isfinite(error) for pair in entry.errors.values() for error in pair)


def test_a_row_keeps_its_columns_and_its_digits():
    row = {"table": "t", "name": "a|b", "unit": "kB", "ours": 1573.2, "peers": {"p": 5e6}}
    row |= {"peer": "p", "ratio": 0.000315, "target": 0.01}
    text = markdown({"machine": {}, "limits": [], "rows": [row]})
    assert text.splitlines()[-1] == r"| a\|b | 1573 kB | p | 5000000 kB | 0.00032 | 0.01 |"
