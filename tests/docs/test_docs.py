"""The manual is true: its code runs, its links lead somewhere, and it names every export."""

import re
import runpy
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.support import ROOT, require, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
MODULES = ["npumat", "npumat.backend", "npumat.testing", "npumat.torch", "npumat.dask"]
MODULES += ["rknpu", "levelzero", "ascend", "emu", "emu.ascendc"]


def blocks(page):
    pattern = r"(?<!<!-- no-run -->\n)^```python\n(.*?)^```"
    return re.findall(pattern, page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_its_code_runs(page, tmp_path):
    for module in re.findall(r"<!-- needs (\w+) -->", page.read_text()):
        require(find_spec(module), f"{module} is not installed")
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run_python("page.py", cwd=tmp_path)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", MODULES)
def test_every_export_is_named(name):
    needs = {"npumat.torch": "torch", "npumat.dask": "distributed"}.get(name, "numpy")
    require(find_spec(needs), f"{needs} is not installed")
    code = " ".join(re.findall(r"```.*?```|`.*?`", "".join(p.read_text() for p in PAGES), re.S))
    assert sorted(set(import_module(name).__all__) - set(re.findall(r"\w+", code))) == []


def test_the_support_table_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "support_table.py"))
    assert script["rewritten"]() == script["PAGE"].read_text(), "run docs/support_table.py"
