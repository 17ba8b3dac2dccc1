"""A SwiGLU mixture-of-experts layer, forward and backward, learning a piecewise function.

Each cluster of inputs has its own target map, so the router must learn to tell them apart.
"""

import argparse

import numpy as np

import npumat as nm

WIDTH, HIDDEN, EXPERTS, TOP, BATCH = 16, 32, 4, 2, 128


def initial_weights(rng):
    shapes = {
        "router": (EXPERTS, WIDTH),
        "gate_up": (EXPERTS, 2 * HIDDEN, WIDTH),
        "down": (EXPERTS, WIDTH, HIDDEN),
    }
    return {
        name: (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
        for name, shape in shapes.items()
    }


def forward(weights, x, **on):
    """The layer's output, and a function from its gradient to the weights' gradients."""
    logits = nm.matmul(x, weights["router"].T, **on)
    chosen = np.argsort(-logits, axis=1)[:, :TOP]
    top = np.take_along_axis(logits, chosen, axis=1)
    shares = np.exp(top - top[:, :1])
    shares /= shares.sum(axis=1, keepdims=True)

    rows, ids = np.repeat(x, TOP, axis=0), chosen.ravel()  # each token, once for each expert
    gate, up = np.split(nm.grouped_matmul(rows, weights["gate_up"], ids, **on), 2, axis=1)
    sigmoid = (1 + np.tanh(gate / 2)) / 2
    hidden = gate * sigmoid * up
    outputs = nm.grouped_matmul(hidden, weights["down"], ids, **on).reshape(len(x), TOP, WIDTH)

    def backward(d_y):
        d_outputs = (shares[:, :, None] * d_y[:, None]).reshape(-1, WIDTH)
        d_hidden, d_down = nm.grouped_matmul_backward(hidden, weights["down"], d_outputs, ids, **on)
        d_gate = d_hidden * up * sigmoid * (1 + gate * (1 - sigmoid))
        d_both = np.hstack([d_gate, d_hidden * gate * sigmoid])
        _, d_gate_up = nm.grouped_matmul_backward(rows, weights["gate_up"], d_both, ids, **on)
        d_shares = np.einsum("tw,tew->te", d_y, outputs)
        d_top = shares * (d_shares - (shares * d_shares).sum(axis=1, keepdims=True))
        d_logits = np.zeros_like(logits)
        np.put_along_axis(d_logits, chosen, d_top, axis=1)
        return {"router": nm.matmul(d_logits.T, x, **on), "gate_up": d_gate_up, "down": d_down}

    return np.einsum("te,tew->tw", shares, outputs), backward


def batches(rng):
    centres = rng.standard_normal((EXPERTS, WIDTH))
    maps = rng.standard_normal((EXPERTS, WIDTH, WIDTH)) / np.sqrt(WIDTH)
    while True:
        cluster = rng.integers(EXPERTS, size=BATCH)
        x = centres[cluster] + 0.5 * rng.standard_normal((BATCH, WIDTH))
        yield x.astype(np.float32), np.einsum("tij,tj->ti", maps[cluster], x).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as rknpu or emu:rk3588; by default the best here")
    parser.add_argument("--compute", choices=["float16"], help="needed on Rockchip")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    on = {"device": args.device, "compute": args.compute}

    rng = np.random.default_rng(0)
    weights = initial_weights(rng)
    momentum = dict.fromkeys(weights, 0)
    print("training on", nm.explain(weights["router"], weights["router"].T, **on).device)
    for step, (x, target) in zip(range(1, args.steps + 1), batches(rng), strict=False):
        y, backward = forward(weights, x, **on)
        for name, gradient in backward(y - target).items():
            momentum[name] = 0.9 * momentum[name] + gradient / BATCH
            weights[name] -= 0.02 * momentum[name]
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step:4}  loss {np.mean((y - target) ** 2):.4f}")


if __name__ == "__main__":
    try:
        main()
    except nm.Error as error:
        raise SystemExit(error) from None
