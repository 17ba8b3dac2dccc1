"""The one path that every product takes: plan, then encode A, multiply and the epilogue.

Take `matmul(a, b, bias=bias, device="rknpu,emu")`, with float16 `a`, and int8 `b` that has a scale
for each column. Both are held with the summed axis last: A is [M,K], and B is [N,K].

1. Check (`_ops/matmul.py`, `_arguments.py`). Each argument becomes its values and its type.
2. Plan (`plan.py`). Types and shapes give a `Call`: the result's shape, how batch axes fold, and a
   `Signature`, which is all that a route depends on. It is cached, and knows no device.
3. Choose a device (`choose` in `_devices/registry.py`), and take the other steps there. Only an
   UnsupportedError moves on to the next. For `a|b`, `ranking.py` first sorts the list.
4. Choose a route (`run.py`, `select.py`). `_lowering/routes.py` finds each `Route` from the
   signature to one of the backend's modes. The device caches an `Executable` for each.
5. Encode (`executable.py`, `_lowering/parts.py`). Each operand becomes parts: matrices that the
   mode takes, with scales and zero points that it does not. On an RK3588, this B's codes become
   float16, and its scales are set aside.
6. Multiply (`weight.py`): a primitive product for each pair of parts, through the device's `Guard`.
7. Add up (`_lowering/sums.py`). Zero points, scales, a float32 bias and an activation go in one
   pass, as does the rounding to 16 bits if nothing follows. `multiply_scaled` may do that pass.
8. The epilogue (`_lowering/epilogue.py`): any other bias, requantising, and the one rounding.

From step 6, each backend reaches C in its own way:

- emu: `_cpu/backend.py`, `products.py` or `weights.py`, then `npumat/_kernels` or BLAS.
- rknpu: `_backend/planner.py` cuts B, `weight.py` packs it, `schedule.py` and `programs.py` share
  the runs out, and `_host/dispatch.py` packs A and calls `rknn_matmul_run` on each core.
- levelzero: `_backend/weight.py`, `launches.py`, then `_objects/commands.py`.
- ascend: `_backend/weights.py` or `quantized.py`, `card.py`, then an aclnn operator.

The other operations take the same steps:

- `prepare` swaps the `DeviceWeight`, which borrows B, for a `PreparedWeight`, which keeps a `Form`
  of it loaded for each route. `Placements` holds one for each device. A call whose types and shapes
  it has seen goes from step 1 to step 4.
- `topk` takes steps 4 to 8 on one `Window` of a prepared weight after another, a `GrowingWeight` on
  each of its segments, and a grouped product on each expert, unless the backend has its own.
- A batch goes to the backend whole if it has `load_batch`, and else a matrix at a time.
- `explain` stops after step 5.
- compute="float16" and "int8" round alike for every device (`_lowering/precision.py`). "fast"
  instead adds routes in step 4, whose encoders round (`_lowering/rounding.py`).
"""
