"""The arithmetic that the encoder and the decoders share."""

import numpy as np


def attention(q, k, v, visible):
    """For each row of `q`, a mean of the rows of `v`, weighted by the `visible` rows of `k`."""
    scores = np.where(visible, q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, bias, epsilon):
    spread = np.sqrt(x.var(axis=-1, keepdims=True) + epsilon)
    return (x - x.mean(axis=-1, keepdims=True)) / spread * gain + bias
