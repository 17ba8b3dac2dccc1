"""`save`, read back by us and by the safetensors package."""

import json
import os

import numpy as np
import pytest
import safetensors
from hypothesis import given
from safetensors.numpy import load_file, save_file

import npumat as nm
from npumat._checkpoint.tensors import TYPE_NAMES
from npumat._dtypes import by_name
from npumat._quant.formats import FORMATS
from tests.golden import each_case, int4_weight
from tests.npumat.checkpoint.samples import from_golden, our_arrays, peer_samples, write_file
from tests.npumat.quant.helpers import (
    assert_same,
    assert_same_array,
    quantized_arrays,
    random_floats,
)
from tests.operands import coded
from tests.support import DATA


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def stored(path):
    """Each tensor's type, shape and bytes, as the safetensors package reads them."""
    return dict(safetensors.deserialize(path.read_bytes()))


@given(q=quantized_arrays())
def test_every_quantised_array_round_trips(q, path):
    nm.save(path, {"odd": np.int8([1]), "w": q})
    assert list(nm.load(path)) == ["odd", "w"]
    assert_same_array(nm.load(path)["w"], q)
    assert len(stored(path)) > 2


def test_every_plain_type_round_trips(path):
    x = np.abs(random_floats((4, 6))) + 1
    tensors = {name: x.astype(by_name(name))[::-1].T for name in TYPE_NAMES}
    tensors |= {"scalar": np.array(3.0), "empty": np.ones((0, 2)), "é.qweight": np.int32([[1]])}
    nm.save(path, tensors | {"swapped": x.astype(">f4"), "list": [1.0]})
    loaded, theirs = nm.load(path), stored(path)
    for name, array in (tensors | {"swapped": x}).items():
        assert (loaded[name].dtype, loaded[name].tobytes()) == (array.dtype, array.tobytes())
        assert loaded[name].shape == array.shape == tuple(theirs[name]["shape"])
        assert loaded[name].flags.aligned


def test_the_safetensors_package_agrees_both_ways(path):
    tensors = {name: random_floats((2, 3)).astype(name) for name in ("float16", "int64", "bool")}
    for save, load in ((nm.save, load_file), (lambda p, t: save_file(t, p), nm.load)):
        save(path, tensors)
        for name, array in tensors.items():
            assert_same(load(path)[name], array)


@each_case("int4", layout="compressed_tensors")
def test_int4_is_stored_as_compressed_tensors_stores_it(case, path, tmp_path):
    nm.save(path, {"fc.weight": int4_weight(case)})
    assert stored(path) == stored(write_file(tmp_path / "peer", from_golden(case).tensors))


@pytest.mark.parametrize("layout", ["gpt-oss", "int8", "mxfp8_e4m3"])
def test_other_peer_layouts_are_stored_as_they_came(layout, path, tmp_path):
    before = stored(peer_samples()[layout].write(tmp_path) / path.name)
    nm.save(path, nm.load(tmp_path))
    assert stored(path) == before


def test_version_1_still_opens():
    loaded = nm.load(DATA / "checkpoint" / "version-1.safetensors")
    expected = our_arrays()
    assert list(loaded) == list(expected)
    for name, q in expected.items():
        assert_same_array(loaded[name], q)


def test_version_2_opens():
    loaded = nm.load(DATA / "checkpoint" / "version-2.safetensors")
    assert {name: q.dequantize().tolist() for name, q in loaded.items()} == {
        "uint4": [[-1, -0.5, 33]],
        "uint8": [[-1, -0.5, 513]],
        "nvfp4": [[1, 2, -12]],
    }


@pytest.mark.parametrize("format", FORMATS)
def test_only_what_needs_version_2_is_written_in_it(format, path):
    version = 2 if format in ("uint4", "uint8", "nvfp4") else 1
    q = coded(format, (1, 32)) if version == 2 else nm.quantize([1.0], format, axis=0)
    nm.save(path, {"q": q})
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["npumat"])["version"] == version
    assert q.__getstate__()["version"] == version


def test_overwriting_keeps_mapped_arrays_and_the_mode(path):
    nm.save(path, {"x": np.ones(2**16)})
    path.chmod(0o640)
    before = nm.load(path)
    nm.save(path, {"y": before["x"][:1]})
    assert before["x"].sum() == 2**16
    assert (list(nm.load(path)), path.stat().st_mode & 0o777) == (["y"], 0o640)


@pytest.mark.parametrize("error", [OSError("no space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(error, path, monkeypatch):
    def fail(descriptor):
        raise error

    nm.save(path, {"old": [1]})
    monkeypatch.setattr(os, "fsync", fail)
    message = rf"no space left.*{path.name}" if isinstance(error, OSError) else None
    with pytest.raises(type(error), match=message):
        nm.save(path, {"new": [2]})
    assert (list(path.parent.iterdir()), list(nm.load(path))) == ([path], ["old"])


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([1], TypeError, "tensors must map"),
        ({1: [1]}, TypeError, "must be str"),
        ({"\ud800": [1]}, ValueError, "not valid Unicode"),
        ({"x": [object()]}, TypeError, r"tensors\['x'\] must be an array"),
        ({"x": [1j]}, TypeError, "safetensors cannot hold"),
        ({"__metadata__": [1]}, ValueError, "needs the name"),
        ({"w": nm.quantize([1], "int8", axis=0), "w_scale": [1]}, ValueError, "needs the name"),
        ({"w": nm.quantize([1], "int4", axis=0), "w_shape": [1]}, ValueError, "needs the name"),
    ],
)
def test_what_cannot_be_stored_writes_nothing(tensors, error, message, path):
    with pytest.raises(error, match=message):
        nm.save(path, tensors)
    assert not list(path.parent.iterdir())


def test_paths_that_cannot_be_written(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        nm.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="no folder"):
        nm.save(tmp_path / "absent" / "x.safetensors", {})


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 has at most 32 axes")
def test_what_load_would_refuse_is_not_saved(path):
    x = np.ones((1,) * 32 + (8,), np.float32)
    for value in (x, nm.quantize(x, "int8", axis=-1)):
        with pytest.raises(ValueError, match=r"tensors\['w'\] has more axes"):
            nm.save(path, {"w": value})
    assert not path.exists()
