import runpy

import pytest

from tests.support import ROOT

CHECK = runpy.run_path(str(ROOT / ".ci" / "check_imports.py"))


@pytest.mark.parametrize(
    ("path", "line", "allowed"),
    [
        ("npumat/_ops/matmul.py", "import emu", False),
        ("npumat/_ops/matmul.py", "from npumat import torch", False),
        ("npumat/_cli/probe.py", "import emu", True),
        ("rknpu/_backend/__init__.py", "from npumat.backend import Backend", True),
        ("rknpu/_backend/__init__.py", "from npumat import DeviceError", True),
        ("rknpu/_backend/__init__.py", "from npumat._ffi.handles import Handle", True),
        ("rknpu/_backend/__init__.py", "from npumat._errors import DeviceError", False),
        ("levelzero/_entry.py", "from npumat import _quant", False),
        ("ascend/_entry.py", "import npumat._engine.run", False),
        ("rknpu/_backend/__init__.py", "from emu import runtime", False),
        ("ascend/_backend/__init__.py", "import tests.support", False),
        ("emu/_rknn/memory.py", "from rknpu._capi import get_ffi", True),
        ("emu/_rknn/memory.py", "from rknpu._chips import CHIPS", False),
        ("emu/_rknn/memory.py", "from rknpu import _entry", False),
        ("emu/_rknn/__init__.py", "from rknpu import _entry", True),
    ],
)
def test_the_checker(tmp_path, path, line, allowed):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(f"def f():\n    {line}\n")
    assert len(list(CHECK["breaches"](tmp_path))) == (not allowed)
