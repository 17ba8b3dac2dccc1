"""A prepared weight owes nothing to the file that it was loaded from."""

import pickle
import shutil

import numpy as np
import pytest

import npumat as nm

FORMATS = [("int8", {}), ("int4", {"group_size": 32, "symmetric": False}), ("mxfp8_e4m3", {})]


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_overwriting_the_file_changes_nothing(device, tmp_path, format, options):
    x = np.ones((1, 256), np.float16)
    for name, value in (("plus", 1), ("minus", -3)):
        w = nm.quantize(np.full((2, 32, 256), value, np.float32), format, axis=2, **options)
        nm.save(tmp_path / name, {"w": w})
    w = nm.load(tmp_path / "plus")["w"]
    with (
        nm.prepare(w[0].T, device=device) as layer,
        nm.prepare_grouped(w, device=device) as experts,
    ):
        shutil.copyfile(tmp_path / "minus", tmp_path / "plus")
        assert abs(w.dequantize() - 1).min() > 1  # the loaded array is a view of the file
        results = [layer(x), layer(x.astype(np.int8)), experts(x, [1])]
        for prepared in (layer, experts):
            results.append(pickle.loads(pickle.dumps(prepared.__getstate__()["weight"])))
    np.testing.assert_allclose(results[:3], 256, rtol=1e-3)
    for stored in results[3:]:
        np.testing.assert_allclose(stored.dequantize(), 1, rtol=1e-3)
