"""A third-party backend, installed as an entry point, works by name everywhere."""

import json
import os

import pytest

from tests.support import ROOT, run_python

MODULE = """
from tests.toy import Toy

class Acme(Toy):
    def __init__(self, *, label="Acme One"):
        super().__init__()
        self.label = label

    def describe(self):
        return {"name": self.label}

def make(**options):
    return Acme(**options)

def full():
    raise MemoryError("no room")

def lazy():
    import acme_sdk

class Mute(Acme):
    def modes(self):
        raise OSError("too many open files")

nothing = 1
"""
ENTRY_POINTS = """
[npumat.backends]
acme = acme_npu:Acme
Made = acme_npu:make
full = acme_npu:full
nothing = acme_npu:nothing
lazy = acme_npu:lazy
mute = acme_npu:Mute
missing = acme_absent:Backend
emu = acme_npu:Acme
"""
START = "import pickle, sys, numpy as np, npumat as nm, pytest\na = np.ones((2, 2), 'f2')\n"


@pytest.fixture
def python(tmp_path):
    """Runs Python where the plugin is installed."""
    (tmp_path / "acme_npu.py").write_text(MODULE)
    metadata = tmp_path / "acme_npu-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-npu\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    environment = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "NPUMAT_DEVICE": ""}
    return lambda *words, **more: run_python(*words, cwd=tmp_path, **environment | more)


def test_it_is_imported_when_named_and_never_joins_auto(python):
    code = """
assert nm.explain(a, a).device == "emu" and nm.device("emu").emulated
assert "acme_npu" not in sys.modules
assert nm.explain(a, a, device="made,emu").device == "made"
assert (nm.matmul(a, a, device="acme") == 2).all()
assert [device.name for device in nm.devices()][-3:] == ["emu", "acme", "made"]
with pytest.raises(ValueError, match="acme"):
    nm.device("acne")
"""
    python("-c", START + code)
    python("-c", START + "assert nm.device() == 'acme'", NPUMAT_DEVICE="acme")


def test_its_weights_and_options_are_pickled(python):
    layer = "nm.prepare(a, device=nm.device('acme', label='Two'))"
    python("-c", START + f"open('layer', 'wb').write(pickle.dumps({layer}))")
    code = """
layer = pickle.loads(open("layer", "rb").read())
assert (layer(a) == 2).all() and layer.device._connection.backend.label == "Two"
"""
    python("-c", START + code)


def test_a_broken_one_is_unavailable_with_the_reason(python):
    code = """
skipped = nm.explain(a, a, device="full,nothing,missing,lazy,mute,emu").skipped
assert "no room" in skipped["full"] and "acme_absent" in skipped["missing"]
assert "acme_sdk" in skipped["lazy"] and "too many open files" in skipped["mute"]
with pytest.raises(TypeError, match="colour"):
    nm.device("acme", colour=1)
assert "must be a Backend subclass" in skipped["nothing"]
"""
    python("-c", START + code)


@pytest.mark.slow
def test_the_command_line(python):
    for words in (["--device", "acme"], []):
        assert "Acme One" in python("-m", "npumat", "probe", *words).stdout
        assert "Acme One" in python("-m", "npumat", "probe", "--json", *words).stdout
    report = json.loads(python("-m", "npumat", "selftest", "--device", "acme", "--json").stdout)
    assert '"status": "pass"' in json.dumps(report)
    assert "acme" in python("-m", "npumat", "bench", "--device", "acme", "--sizes", "32").stdout


def test_the_pytest_plugin(python, tmp_path):
    test = "def test_it(npumat_device):\n    assert npumat_device == 'acme'\n"
    (tmp_path / "test_it.py").write_text(test)
    assert "1 passed" in python("-m", "pytest", "--npumat-device", "acme", "test_it.py").stdout
