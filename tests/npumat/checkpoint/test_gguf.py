"""GGUF, with the gguf package as the writer and the oracle."""

import io
import os
import pickle
import struct

import gguf
import numpy as np
import pytest

import npumat as nm
from npumat._checkpoint.gguf.types import BY_NUMBER
from npumat.testing import assert_product
from tests.npumat.checkpoint.gguf_files import (
    ARRAYS,
    HALVES,
    METADATA,
    TYPES,
    add_every_kind_of_value,
    random_blocks,
    write_gguf,
)
from tests.npumat.quant.helpers import assert_same_array, scratch_bytes
from tests.operands import random

PLAIN = {f"t{i}": np.full((2, i + 1), i, np.float32) for i in range(5)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def text(value):
    return struct.pack("<Q", len(value)) + value


def record(name=b"w", shape=(8,), type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def key(name, type, value):
    return text(name) + struct.pack("<I", type) + value


def by_hand(keys=(), records=(), size=32, version=3):
    header = struct.pack("<4sIQQ", b"GGUF", version, len(records), len(keys))
    header += b"".join([*keys, *records])
    return header + bytes(-len(header) % 32 + size)


@pytest.mark.parametrize("type", HALVES)
@pytest.mark.parametrize("shape", [(256,), (0, 256), (3, 2, 512), (700, 512)], ids=str)
def test_each_type_has_the_values_that_the_package_gives(type, shape, path):
    blocks = random_blocks(type, shape)
    w = nm.load(write_gguf(path, {"w": (type, blocks)}))["w"]
    assert (w.shape, w.axis) == (shape, len(shape) - 1)
    if w.size:
        np.testing.assert_array_equal(w.dequantize(), gguf.dequantize(blocks, TYPES[type]))
    assert w.nbytes <= (1.25 * w.size if type[1] in "56" else 1.4 * blocks.nbytes)
    np.testing.assert_array_equal(nm.load(path, raw=True)["w"], blocks)


@pytest.mark.parametrize("type", HALVES)
def test_each_type_is_multiplied_saved_and_pickled(type, path, tmp_path):
    w = nm.load(write_gguf(path, {"w": (type, random_blocks(type, (40, 512)))}))["w"]
    x = random((3, 512), "float16")
    for device in ("emu", "emu:rk3588", "emu:bmg", "emu:ascend950"):
        assert_product(nm.matmul(x, w.T, device=device), x, w.T)
    with nm.prepare(w.T, compute="fast", device="emu") as layer:
        assert "blocks of 32" in nm.explain(x, layer).route
        assert_product(layer(x), x, w.T, compute="fast")
    nm.save(tmp_path / "w.safetensors", {"w": w})
    assert_same_array(nm.load(tmp_path / "w.safetensors")["w"], w)
    assert_same_array(pickle.loads(pickle.dumps(w)), w)


def test_the_sizes_of_blocks_are_the_packages():
    theirs = {t.value: (t.name, *sizes) for t, sizes in gguf.GGML_QUANT_SIZES.items()}
    shared = theirs.keys() & BY_NUMBER.keys()
    assert len(shared) >= 30
    assert {n: BY_NUMBER[n][:3] for n in shared} == {n: theirs[n] for n in shared}


def test_plain_tensors_are_views_of_the_file(path):
    x = np.arange(-3, 3).reshape(2, 3)
    names = ("float16", "float32", "float64", "int8", "int16", "int32", "int64")
    tensors = {name: x.astype(name) for name in names}
    tensors["bfloat16"] = "BF16", gguf.quantize(x.astype(np.float32), TYPES.BF16)
    loaded = nm.load(write_gguf(path, tensors, lambda writer: writer.add_custom_alignment(256)))
    assert list(loaded) == list(tensors)
    for name, array in loaded.items():
        assert (array.dtype.name, array.tolist()) == (name, x.tolist())
        assert (array.flags.writeable, array.flags.owndata) == (False, False)


def test_metadata(path):
    metadata = nm.load(write_gguf(path, {}, add_every_kind_of_value)).metadata
    expected = {"general.architecture": "llama"} | METADATA | ARRAYS
    assert metadata == expected == pickle.loads(pickle.dumps(metadata))
    assert list(map(type, metadata.values())) == list(map(type, expected.values()))


def test_text_that_is_not_utf8_keeps_its_bytes(path):
    path.write_bytes(by_hand([key(b"k", 8, text(b"\xe2\x96"))], [record()], version=2))
    assert nm.load(path).metadata["k"].encode("utf-8", "surrogateescape") == b"\xe2\x96"


def test_opening_reads_no_vocabulary_and_no_tensor(path):
    tensors = {"w": ("Q4_K", random_blocks("Q4_K", (2048, 256)))}
    write_gguf(path, tensors, lambda writer: writer.add_token_list(list(map(str, range(20_000)))))
    nm.load(path)
    assert scratch_bytes(lambda: len(nm.load(path))) < 40_000 + io.DEFAULT_BUFFER_SIZE


def test_other_types_are_refused_entry_by_entry(path):
    blocks = random_blocks("IQ4_XS", (2, 256))
    tensors = nm.load(write_gguf(path, {"odd": ("IQ4_XS", blocks)} | PLAIN))
    with pytest.raises(ValueError, match=r"model\.gguf.*'odd'.*IQ4_XS.*raw=True"):
        tensors["odd"]
    assert tensors["t1"].tolist() == PLAIN["t1"].tolist()
    np.testing.assert_array_equal(nm.load(path, raw=True)["odd"], blocks)


def test_a_type_of_unknown_size_reaches_the_next_tensor(path):
    records = [record(b"a", type=139), record(b"empty", (0,), 139, 64), record(offset=64)]
    path.write_bytes(by_hand([], [*records, record(b"z", type=139, offset=96)], 100))
    assert nm.load(path)["w"].shape == (8,)
    with pytest.raises(ValueError, match=r"'a'.*type 139.*raw=True"):
        nm.load(path)["a"]
    assert [x.nbytes for x in nm.load(path, raw=True).values()] == [64, 0, 32, 4]


@pytest.mark.parametrize("listing", ["weight_names", "inverse_weight_names"])
def test_a_rotated_weight_is_refused_in_any_part(listing, path, tmp_path):
    def declare(writer):
        writer.add_array(f"prism.hadamard.{listing}", ["t0", "w"])

    blocks = random_blocks("Q8_0", (2, 32))
    write_gguf(path, PLAIN | {"w": ("Q8_0", blocks)}, declare, split_max_tensors=2)
    for name in ("t0", "w"):
        with pytest.raises(ValueError, match=rf"'{name}'.*\.{listing} .* rotation.*raw=True"):
            nm.load(tmp_path)[name]
    assert nm.load(tmp_path)["t1"].tolist() == PLAIN["t1"].tolist()
    np.testing.assert_array_equal(nm.load(tmp_path, raw=True)["w"], blocks)


def test_a_split_model_opens_from_any_part_or_its_folder(path, tmp_path):
    write_gguf(path, PLAIN, split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for start in (*parts, tmp_path):
        loaded = nm.load(start)
        assert {name: x.tolist() for name, x in loaded.items()} == {
            name: x.tolist() for name, x in PLAIN.items()
        }
        assert loaded.metadata["general.architecture"] == "llama"

    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ValueError, match=r"00003-of-00004.gguf is not the part"):
        nm.load(parts[0])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"00003-of-00004.gguf .* missing"):
        nm.load(tmp_path)
    with pytest.raises(ValueError, match=r"part 1 of 4, so its name must end"):
        nm.load(parts[0].rename(path))


def test_any_name_will_do_but_a_folder_needs_one_model(path, tmp_path):
    assert list(nm.load(write_gguf(tmp_path / "sha256-0123", PLAIN))) == list(PLAIN)
    write_gguf(path, PLAIN)
    assert list(nm.load(tmp_path)) == list(PLAIN)
    write_gguf(tmp_path / "other.GGUF", PLAIN)
    with pytest.raises(ValueError, match=r"several GGUF models.*model.gguf.*other.GGUF"):
        nm.load(tmp_path)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    write_gguf(path, {"w": np.ones(8, np.float32)}, add_every_kind_of_value)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"model\.gguf.*truncated"):
            nm.load(path)


def test_metadata_of_a_rewritten_file_is_refused(path):
    metadata = nm.load(write_gguf(path, PLAIN)).metadata
    write_gguf(path, PLAIN, add_every_kind_of_value)
    with pytest.raises(ValueError, match="changed since"):
        metadata["general.architecture"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (by_hand(version=1), "version 1 of GGUF"),
        (by_hand(version=3 << 24), "big-endian"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0), "claims 1,152,.* tensors"),
        (by_hand([key(b"k", 13, b"")]), "'k' has the unknown type 13"),
        (by_hand([key(b"k", 7, b"\1")] * 2), "'k' appears twice"),
        (by_hand([key(b"k", 8, struct.pack("<Q", 2**63))]), "truncated.*'k'"),
        (by_hand([key(b"k", 9, struct.pack("<IQ", 8, 2**62))]), "truncated.*'k'"),
        (by_hand([key(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]), "nested too deeply"),
        (by_hand([key(b"k", 9, struct.pack("<IQ", 9, 10**5))], size=10**6), "arrays allowed"),
        (by_hand([key(b"general.alignment", 4, bytes(4))]), "alignment is 0"),
        (by_hand([key(b"general.alignment", 8, text(b"32"))]), "alignment must be a whole"),
        (by_hand([], [record(), record(offset=32)], 64), "'w' appears twice"),
        (by_hand([], [record(shape=[1] * 99)]), "99 axes"),
        (by_hand([], [record(shape=[2**62, 2**62])]), "impossible shape"),
        (by_hand([], [record(shape=[2**40])]), "truncated"),
        (by_hand([], [record(shape=[48], type=2)]), "Q4_0 .* a block has 32"),
        (by_hand([], [record(offset=4)], 64), "follows a gap"),
        (by_hand([], [record(), record(b"v")]), "overlaps"),
        (by_hand([], [record(shape=[32], type=1)], 128), "64 bytes that its header does not"),
        (by_hand([], [record(b"\x1b[2J" * 10**5, offset=32)]), r"'\\x1b\[2J.{150,250}$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_file_is_named_with_the_cause(contents, message, path):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=rf"model\.gguf.*{message}"):
        nm.load(path)
