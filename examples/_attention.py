"""The KV cache of one layer, and attention over it: in NumPy, or in weights that grow."""

import numpy as np

import npumat as nm

#: Tokens that attend at once. Each block skips the keys that follow it.
BLOCK = 64
#: Added to a block's last scores, this hides from each token those that follow it.
FUTURE = np.triu(np.full((BLOCK, BLOCK), -np.inf, np.float32), 1)


class Cache:
    """A subclass adds `store`, `score` and `weigh`. Its arrays have the shared heads first."""

    def __init__(self, heads):
        self.heads, self.length = heads, 0

    def attend(self, heads, wanted):
        """Stores new tokens, and gives the attention of the last `wanted`.

        `heads` is [tokens, heads, width]: the queries, then the keys, then the values.
        """
        shared, done, blocks = self.heads, 0, []
        for first in range(len(heads) - wanted, len(heads), BLOCK):
            new = heads[done : first + BLOCK]
            self.store(
                new[:, -2 * shared : -shared].transpose(1, 2, 0), new[:, -shared:].swapaxes(0, 1)
            )
            self.length, done = self.length + len(new), done + len(new)
            blocks.append(self.mix(heads[first:done, : -2 * shared]))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def mix(self, queries):
        """The attention of the last tokens that were stored."""
        count, _, width = queries.shape
        scores = self.score(queries.swapaxes(0, 1).reshape(self.heads, -1, count, width))
        if count > 1:
            scores[..., -count:] += FUTURE[:count, :count]
        scores -= scores.max(axis=3, keepdims=True)
        np.exp(scores, out=scores)
        mixed = self.weigh(scores)
        mixed /= scores.sum(axis=3, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1)

    def close(self):
        pass


class ArrayCache(Cache):
    """The quicker one for a short context, where the cost of a call counts most."""

    def __init__(self, heads, width):
        super().__init__(heads)
        self.keys = np.empty((heads, width, 0), np.float32)
        self.values = np.empty((heads, 0, width), np.float32)

    def reserve(self, length):
        heads, held, width = self.values.shape
        if length > held:
            # An odd number of cache lines, so that the rows of the keys do not evict each other.
            room = max(length + 64, 2 * held) // 16 * 16 | 16
            keys = np.empty((heads, width, room), np.float32)
            values = np.empty((heads, room, width), np.float32)
            keys[..., :held], values[:, :held] = self.keys, self.values
            self.keys, self.values = keys, values

    def store(self, keys, values):
        place = slice(self.length, self.length + keys.shape[2])
        self.keys[..., place], self.values[:, place] = keys, values

    def score(self, queries):
        return queries @ self.keys[:, None, :, : self.length]

    def weigh(self, scores):
        return scores @ self.values[:, None, : self.length]


class PreparedCache(Cache):
    """It takes over from an ArrayCache. `options` are those of `nm.prepare`."""

    def __init__(self, earlier, **options):
        super().__init__(earlier.heads)
        self.length = length = earlier.length
        self.keys = nm.prepare(earlier.keys[:, None, :, :length], grow="columns", **options)
        self.values = nm.prepare(earlier.values[:, None, :length], grow="rows", **options)

    def store(self, keys, values):
        self.keys.append(keys[:, None])
        self.values.append(values[:, None])

    def score(self, queries):
        return queries @ self.keys

    def weigh(self, scores):
        return scores @ self.values

    def close(self):
        self.keys.close()
        self.values.close()
