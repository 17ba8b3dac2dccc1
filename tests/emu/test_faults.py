"""Faults as text, which NPUMAT_FAULTS and --faults take."""

import pytest

import emu


def test_faults_from_text():
    faults = emu.Faults.parse("zeros, fail=3,memory=2M,Flush-Subnormals=0,version=1.6.0")
    assert faults == emu.Faults(zeros=True, fail=3, memory=2**21, version="1.6.0")
    for text in ("zero", "fail", "fail=x", "zeros=yes"):
        with pytest.raises(ValueError, match="fault"):
            emu.Faults.parse(text)
