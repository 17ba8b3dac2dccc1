"""The arithmetic of transformers besides their linear layers."""

import numpy as np


def attention(q, k, v, visible):
    """For each row of `q`, a mean of the rows of `v`, weighted by the `visible` rows of `k`."""
    scores = np.where(visible, q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def rms_norm(x, gain, epsilon):
    y = x * gain
    if x.shape[:-1] == (1,):  # Python's floats are quicker than arrays of one number
        y *= (float(x[0] @ x[0]) / x.size + epsilon) ** -0.5
    else:
        y *= (np.einsum("...i,...i", x, x)[..., None] / x.shape[-1] + epsilon) ** -0.5
    return y


def layer_norm(x, gain, bias, epsilon):
    y = rms_norm(x - x.mean(axis=-1, keepdims=True), gain, epsilon)
    y += bias
    return y
