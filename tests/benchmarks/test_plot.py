"""The plot of the headline, and that the published one shows the published figures."""

import re
from importlib.util import find_spec
from statistics import geometric_mean

import pytest

from benchmarks import plot
from benchmarks.report import markdown
from tests.support import ROOT, require

PAGE = ROOT / "docs" / "performance.md"


def labels(svg):
    return re.findall(r">(\d\.\d\d)</text>", svg.read_text(encoding="utf-8"))


def output(**changes):
    row = {"table": "headline", "name": "fast int8, 8x64x64", "unit": "ms", "target": 1}
    row |= {"ours": 5, "peers": {"p": 4}, "peer": "p", "ratio": 1.25, "notes": {"left out": "q"}}
    return markdown({"machine": {}, "limits": [], "rows": [row | changes]})


def test_it_draws_the_benchmarks_own_output(tmp_path):
    require(find_spec("matplotlib"), "matplotlib is not installed")
    (tmp_path / "run.md").write_text(output())
    plot.main([str(tmp_path / "run.md"), str(tmp_path / "run.svg")])
    assert labels(tmp_path / "run.svg") == ["1.25"]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"table": "other"}, "no headline"), ({"skipped": "absent"}, "no ratio")]
)
def test_a_run_without_the_ratios_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        plot.read(output(**changes))


def test_the_picture_the_table_and_the_readme_agree():
    weights = plot.read(PAGE.read_text(encoding="utf-8")).values()
    ratios = [found[m] for m in (1, 8, 128, 512) for found in weights]
    assert labels(PAGE.with_name("headline.svg")) == [f"{ratio:.2f}" for ratio in ratios]
    for page in (PAGE, ROOT / "README.md"):
        assert f"{geometric_mean(ratios):.2f}" in page.read_text(encoding="utf-8")
