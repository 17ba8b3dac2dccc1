"""Top-k search by cosine similarity, with inserts and deletes, on one device or a Dask cluster.

python examples/search.py                                  # random vectors, one device
python examples/search.py --insert more.npy --delete 1 7   # the new ones are numbered on
python examples/search.py --workers 2 --device emu:rk3588  # a cluster on this machine
python examples/search.py --scheduler ADDRESS --vectors corpus.npy --queries queries.npy
"""

import argparse
from contextlib import ExitStack

import numpy as np

import npumat as nm

#: A deleted vector. Its scores are NaN, which `topk` puts last, and the others keep their numbers.
DELETED = np.nan


def unit(vectors):
    vectors = np.atleast_2d(vectors).astype(np.float32)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float16)


def index_on_a_device(vectors, more, args, stack):
    index = stack.enter_context(nm.prepare(vectors.T, grow="columns", device=args.device))
    index.append(more.T)
    index[:, args.delete] = DELETED
    return index


def index_on_a_cluster(vectors, more, args, stack):
    """A weight on a cluster does not grow, so the changes come first."""
    from distributed import Client, LocalCluster

    import npumat.dask

    vectors = np.concatenate([vectors, more])
    vectors[args.delete] = DELETED
    address = args.scheduler or stack.enter_context(
        LocalCluster(n_workers=args.workers, threads_per_worker=1, dashboard_address=None)
    )
    client = stack.enter_context(Client(address))
    return stack.enter_context(npumat.dask.prepare(vectors.T, client=client, device=args.device))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vectors", help="a .npy file, one vector a row; by default random ones")
    parser.add_argument("--queries", help="likewise; by default noisy copies of the first three")
    parser.add_argument("--insert", help="likewise: vectors to add to the index")
    parser.add_argument("--delete", type=int, nargs="+", default=[], help="numbers of vectors")
    parser.add_argument("-k", type=int, default=3)
    parser.add_argument("--device", help="by default the best on each machine")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    parser.add_argument("--workers", type=int, help="start a local cluster of this size")
    args = parser.parse_args()
    if args.k < 1:
        parser.error("-k must be at least 1")

    rng, on_cluster = np.random.default_rng(0), args.scheduler or args.workers
    vectors = unit(np.load(args.vectors) if args.vectors else rng.standard_normal((20_000, 128)))
    noisy = vectors[:3] + 0.03 * rng.standard_normal(vectors[:3].shape)
    queries = unit(np.load(args.queries) if args.queries else noisy)
    more = unit(np.load(args.insert)) if args.insert else vectors[:0]
    with ExitStack() as stack:
        index = (index_on_a_cluster if on_cluster else index_on_a_device)(
            vectors, more, args, stack
        )
        scores, numbers = index.topk(queries, min(args.k, index.shape[1]))
        where = f"{len(index.workers)} workers" if on_cluster else index.device
    print(f"searched {index.shape[1] - len(set(args.delete))} vectors on {where}")
    for query, best in enumerate(zip(numbers, scores, strict=True)):
        found = (f"#{i} {score:.3f}" for i, score in zip(*best, strict=True) if not np.isnan(score))
        print(f"query {query}:", "  ".join(found))


if __name__ == "__main__":
    try:
        main()
    except (nm.Error, OSError, ValueError, IndexError) as error:
        raise SystemExit(error) from None
