"""Trade accuracy for memory: one weight in several formats."""

import numpy as np

import npumat as nm

rng = np.random.default_rng(0)
x = rng.standard_normal((4, 512)).astype(np.float16)
w = rng.standard_normal((256, 512)).astype(np.float16)  # [N,K], like a torch weight
exact = nm.matmul(x, w.T)

for format, options in [("int8", {}), ("int4", {"group_size": 128}), ("mxfp4_e2m1", {})]:
    q = nm.quantize(w, format, axis=1, **options)
    error = np.linalg.norm(nm.matmul(x, q.T) - exact) / np.linalg.norm(exact)
    print(f"{format:11} {q.nbytes / w.nbytes:4.0%} of the bytes, {error:5.1%} error")
