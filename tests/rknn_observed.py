"""The recordings in tests/data/rknn_observed: what librknnrt 2.3.2 was seen to do."""

import gzip
import json

import numpy as np

from tests.support import DATA


def observed(name):
    with gzip.open(DATA / "rknn_observed" / f"{name}.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


def hashed_bytes(count, seed):
    """The input of a recorded layout."""
    x = (np.arange(count, dtype=np.uint32) + np.uint32(seed)) * np.uint32(2654435761)
    return ((x ^ x >> 15) * np.uint32(2246822519) >> 24).astype(np.uint8)
