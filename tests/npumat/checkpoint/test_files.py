"""Finding and reading files, sound and damaged."""

import json
import os
import pickle
import sys

import numpy as np
import pytest

import npumat as nm
from tests.npumat.checkpoint.samples import file_bytes, write_file, write_shards
from tests.npumat.quant.helpers import assert_same, scratch_bytes
from tests.support import ROOT, run_python

TENSORS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.int8([1, 2, 3])}
ODD_NAME = "\x1b[2J\u202e" * 10**4


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_it_is_a_lazy_read_only_mapping(tmp_path):
    path = write_file(tmp_path / "big.safetensors", {"x": np.ones(2**22, np.uint8)} | TENSORS)
    tensors = nm.load(os.fsencode(path))
    assert (list(tensors), tensors.get("c"), "a" in tensors) == (["x", "a", "b"], None, True)
    assert scratch_bytes(lambda: nm.load(path)["x"].nbytes) < 2**20
    with pytest.raises(ValueError, match="read-only"):
        tensors["a"][0] = 1
    with pytest.raises(TypeError):
        tensors["c"] = 1
    assert_same(pickle.loads(pickle.dumps(tensors))["a"], TENSORS["a"])


def test_small_floats(tmp_path):
    header = {
        "bf16": entry("BF16", [1], [0, 2]),
        "e4m3": entry("F8_E4M3", [1], [2, 3]),
        "e5m2": entry("F8_E5M2", [1], [3, 4]),
        "e8m0": entry("F8_E8M0", [1], [4, 5]),
        "fp4": entry("F4", [2], [5, 6]),
        "fp6": entry("F6_E2M3", [4], [6, 9]),
    }
    path = tmp_path / "x.safetensors"
    path.write_bytes(file_bytes(header, bytes.fromhex("c03f 7e 7b 86 f1 000000")))
    tensors = nm.load(path)
    values = [tensors[name].astype(np.float32).tolist() for name in list(header)[:5]]
    assert values == [[1.5], [448], [57344], [128], [0.5, -6]]
    with pytest.raises(ValueError, match="'fp6' is F6_E2M3"):
        tensors["fp6"]


def test_a_hugging_face_cache(tmp_path):
    for folder in ("blobs", "refs", "snapshots/old", "snapshots/new"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "refs/main").write_text("new")
    link = tmp_path / "snapshots/new/model.safetensors"
    link.symlink_to(write_file(tmp_path / "blobs/0123", TENSORS))
    for path in (tmp_path, link.parent, link):
        assert_same(nm.load(path)["a"], TENSORS["a"])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty or truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (pickle.dumps(TENSORS), "a pickle"),
        (b"PK\x03\x04" + bytes(range(1, 30)), "never loaded"),
        (b"GGUF\x03\0\0\0" + bytes(9), "GGUF"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "an ONNX model"),
        (b"<!DOCTYPE html><html>", "failed download"),
        (b"\xff" * 8 + b"{}", "claims a header"),
        (file_bytes(b"{"), "not valid JSON"),
        (file_bytes(b'{"\xff": 1}'), "not valid JSON"),
        (file_bytes(b"[" * 10**5), "not valid JSON"),
        (file_bytes(b'{"a": 1, "a": 2}'), "appears twice"),
        (file_bytes([]), "must be a JSON object"),
        (file_bytes({"__metadata__": {"a": 1}}), "__metadata__"),
        (file_bytes({"a": entry()}, bytes(3)), "truncated"),
        (file_bytes({"a": entry()}, bytes(5)), "1 bytes that its header does not describe"),
        (file_bytes({"a": entry(), "b": entry()}, bytes(4)), "overlaps"),
        (file_bytes({"a": entry(offsets=[1, 5])}, bytes(5)), "follows a gap"),
        (file_bytes({"a": entry(offsets=[-4, 0])}), "impossible data_offsets"),
        (file_bytes({"a": entry("F24")}, bytes(4)), "unknown dtype"),
        (file_bytes({"a": entry(shape=[2**40])}, bytes(4)), "data_offsets are"),
        (file_bytes({"a": entry(shape=[2**40], offsets=[0, 2**40])}), "truncated"),
        (file_bytes({"a": entry(shape=[-2, -2])}, bytes(4)), "impossible shape"),
        (file_bytes({"a": entry(shape=[0, 2**62, 4], offsets=[0, 0])}), "impossible shape"),
        (file_bytes({"__metadata__": {"npumat": '{"version": 3}'}}), "version 3 .* upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_the_cause(contents, message, tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(contents)
    with pytest.raises(ValueError, match=rf"bad\.safetensors.*{message}"):
        nm.load(tmp_path)


def test_a_file_cut_short_after_loading_raises(tmp_path):
    path = write_file(tmp_path / "x.safetensors", {"x": np.ones(2**16, np.uint8)})
    tensors = nm.load(path)
    os.truncate(path, 100)
    with pytest.raises(ValueError, match="truncated since"):
        tensors["x"]


@pytest.mark.parametrize("name", ["b", "a_longer_name"])
@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_file_rewritten_in_place_raises(name, keeps_time, tmp_path):
    path = write_file(tmp_path / "x.safetensors", {"a": np.ones(4, np.uint8)})
    tensors, before = nm.load(path), path.stat()
    write_file(path, {name: np.zeros(4, np.uint8)})
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match=r"x\.safetensors.*changed since"):
        tensors["a"]


def test_new_values_under_the_same_header_raise_but_a_deleted_file_does_not(tmp_path):
    path = write_file(tmp_path / "x.safetensors", {"a": np.ones(4, np.uint8)})
    os.utime(path, (0, 0))
    old = nm.load(path)
    new = nm.load(write_file(path, {"a": np.zeros(4, np.uint8)}))
    with pytest.raises(ValueError, match="changed since"):
        old["a"]
    path.unlink()
    assert new["a"].tolist() == [0] * 4


def test_an_index_beside_model_safetensors_counts_if_it_names_it(tmp_path):
    homes = {"fc": "model.safetensors", "mtp": "model_mtp.safetensors"}
    for name, file in homes.items():
        write_file(tmp_path / file, {name: np.ones(1, np.uint8)})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    assert list(nm.load(tmp_path)) == ["fc", "mtp"]
    index.write_text(json.dumps({"weight_map": {"fc": "model-00001-of-00002.safetensors"}}))
    assert list(nm.load(tmp_path)) == ["fc"]


def test_the_metadata_of_safetensors(tmp_path):
    (tmp_path / "x.safetensors").write_bytes(file_bytes({"__metadata__": {"format": "pt"}}))
    assert nm.load(tmp_path).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    "header", [{ODD_NAME: entry("F24")}, {ODD_NAME: entry(offsets=[1, 5])}, {"a": entry(ODD_NAME)}]
)
def test_names_are_escaped_and_shortened(header, tmp_path):
    (tmp_path / "x.safetensors").write_bytes(file_bytes(header, bytes(5)))
    with pytest.raises(ValueError, match=r"\\x1b") as caught:
        nm.load(tmp_path)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 500


def test_a_missing_shard_is_named_with_or_without_an_index(tmp_path):
    index = write_shards(tmp_path, TENSORS)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors is missing"):
            nm.load(tmp_path)
        index.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (None, "needs a weight_map"),
        ({"a": "../model-00001-of-00002.safetensors"}, "not inside its folder"),
        ({"a": "/model-00001-of-00002.safetensors"}, "not inside its folder"),
        ({"b": "model-00001-of-00002.safetensors"}, "does not hold it"),
    ],
)
def test_an_index_that_lies(weight_map, message, tmp_path):
    write_shards(tmp_path, TENSORS).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=rf"index\.json .*{message}"):
        nm.load(tmp_path)


def test_folders_without_one_clear_model(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin' is a pickle"):
        nm.load(tmp_path)
    for name in "xy":
        write_file(tmp_path / f"{name}.safetensors", TENSORS)
    with pytest.raises(ValueError, match="'a' is in both"):
        nm.load(tmp_path)


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        nm.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="path must be"):
        nm.load(3)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        nm.load(tmp_path / "pipe")


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap reads /proc")
@pytest.mark.slow
def test_a_short_run_of_the_fuzzer():
    assert (
        "600 cases"
        in run_python("-m", "tests.npumat.checkpoint.fuzz", "--cases=600", cwd=ROOT).stdout
    )
