"""The committed SPIR-V is what the committed sources give."""

import shutil
import sys

import pytest

from emu._ze.compute_spirv import read_entries
from levelzero._kernels import FOLDER, PROGRAMS, build
from tests.support import ROOT, run_python


def test_the_spirv_is_not_stale():
    assert build.stale() == [], "run: python -m levelzero._kernels.build"


@pytest.mark.parametrize("name", ["common.cl", "dpas.cl", "dp4a_i8.spv", "new.cl"])
def test_a_changed_file_is_stale(tmp_path, name):
    folder = shutil.copytree(FOLDER, tmp_path / "kernels")
    with (folder / name).open("ab") as file:
        file.write(b"    ")
    assert build.stale(folder) == [name]


def test_changed_options_are_stale(monkeypatch):
    monkeypatch.setattr(build, "PROGRAMS", (PROGRAMS[0]._replace(layout="plain"), *PROGRAMS[1:]))
    assert build.stale() == [PROGRAMS[0].name]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_the_table_agrees_with_the_spirv(program):
    entries = read_entries(program.path.read_bytes())
    launches = [program.launch(m, 1) for m in (1, 100)]
    assert {name: entry.group_size for name, entry in entries.items()} == {
        launch.entry: launch.group_size for launch in launches
    }
    assert {entry.dpas and entry.sub_group_size for entry in entries.values()} == {program.width}


@pytest.mark.parametrize(
    ("ocloc", "message"), [("absent", "not found"), (sys.executable, "failed")]
)
def test_a_missing_or_failing_compiler_changes_nothing(ocloc, message):
    done = run_python("-m", "levelzero._kernels.build", "--ocloc", ocloc, check=False, cwd=ROOT)
    assert done.returncode == 1
    assert message in done.stderr
    assert build.stale() == []
