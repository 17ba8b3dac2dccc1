"""Top-k search by cosine similarity, on one device or over a Dask cluster.

python examples/search.py                                  # random vectors, one device
python examples/search.py --workers 2 --device emu:rk3588  # a cluster on this machine
python examples/search.py --scheduler ADDRESS --vectors corpus.npy --queries queries.npy
"""

import argparse
from contextlib import ExitStack

import numpy as np

import npumat as nm


def unit(vectors):
    vectors = np.atleast_2d(vectors).astype(np.float32)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float16)


def top_k(scores, k):
    """The columns of each row's k highest scores, the best first."""
    k = min(k, scores.shape[1])
    best = np.argpartition(-scores, k - 1, axis=1)[:, :k]
    order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1)
    return np.take_along_axis(best, order, axis=1)


def prepare_index(vectors, args, stack):
    if not (args.scheduler or args.workers):
        index = stack.enter_context(nm.prepare(vectors.T, device=args.device))
        return index, str(index.device)
    from distributed import Client, LocalCluster

    import npumat.dask

    address = args.scheduler or stack.enter_context(
        LocalCluster(n_workers=args.workers, threads_per_worker=1, dashboard_address=None)
    )
    client = stack.enter_context(Client(address))
    index = stack.enter_context(npumat.dask.prepare(vectors.T, client=client, device=args.device))
    return index, f"{len(index.workers)} workers"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vectors", help="a .npy file, one vector a row; by default random ones")
    parser.add_argument("--queries", help="likewise; by default noisy copies of the first three")
    parser.add_argument("-k", type=int, default=3)
    parser.add_argument("--device", help="by default the best on each machine")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    parser.add_argument("--workers", type=int, help="start a local cluster of this size")
    args = parser.parse_args()
    if args.k < 1:
        parser.error("-k must be at least 1")

    rng = np.random.default_rng(0)
    vectors = unit(np.load(args.vectors) if args.vectors else rng.standard_normal((20_000, 128)))
    noisy = vectors[:3] + 0.03 * rng.standard_normal(vectors[:3].shape)
    queries = unit(np.load(args.queries) if args.queries else noisy)
    with ExitStack() as stack:
        index, where = prepare_index(vectors, args, stack)
        scores = queries @ index
    print(f"searched {len(vectors)} vectors on {where}")
    for query, best in enumerate(top_k(scores, args.k)):
        print(f"query {query}:", "  ".join(f"#{i} {scores[query, i]:.3f}" for i in best))


if __name__ == "__main__":
    try:
        main()
    except (nm.Error, OSError, ValueError) as error:
        raise SystemExit(error) from None
