"""aclnnGroupedMatmulV4, V5 and Add, on lists of one float tensor."""

from __future__ import annotations

import numpy as np

from emu._cann._elements import BF16, F16, F32, FLOATS
from emu._cann._platform import MODERN, Platform
from emu._cann._status import modelled, need
from emu._cann._tensors import IntArray, Job, Kernel, Tensor, TensorList, check, check_inner
from emu._runtime import Misuse

SPLIT_M, SPLIT_K = 0, 2
ENDS, COUNTS = 0, 1


def _check_groups(groups: Tensor) -> int:
    check("groupList", groups, "int64", ranks=[1], dense=True)
    need(1 <= groups.size <= 1024, f"groupList must have 1 to 1024 entries, not {groups.size}")
    return groups.size


def _slices(kernel: Kernel, groups: Tensor, kind: int, rows: int) -> list[slice]:
    """The list is on the device, so no call can check it: a card would run off the tensors."""
    values = kernel.read(groups)
    ends = np.cumsum(values) if kind == COUNTS else values
    starts = np.append(0, ends[:-1])
    if (ends < starts).any() or ends[-1] > rows:
        raise Misuse(f"groupList {values} of type {kind} does not divide {rows} rows")
    return list(map(slice, starts.tolist(), ends.tolist()))


def _only(name: str, tensors: TensorList) -> Tensor:
    need(tensors.members, f"{name} is an empty list")
    modelled(len(tensors.members) == 1, f"several tensors in {name}")
    return tensors.members[0]


def matmul(
    platform: Platform,
    x: TensorList,
    weight: TensorList,
    bias: TensorList | None,
    scale: TensorList | None,
    offset: TensorList | None,
    antiquantScale: TensorList | None,
    antiquantOffset: TensorList | None,
    perTokenScale: TensorList | None,
    groupList: Tensor | None,
    activationInput: TensorList | None,
    activationScale: TensorList | None,
    activationOffset: TensorList | None,
    split_item: int,
    group_type: int,
    list_type: int,
    activation: int,
    tuningConfig: IntArray | None,
    out: TensorList,
    featureOut: TensorList | None,
    scaleOut: TensorList | None,
) -> Job:
    need(not (tuningConfig and platform.is_950), f"{platform.soc} takes no tuningConfig")
    platform.runs("grouped products", *MODERN, "310P")
    modelled(platform.modern, f"grouped products on {platform.soc}")
    quantised = scale or offset or antiquantScale or antiquantOffset or perTokenScale
    modelled(not quantised, "quantised grouped products")
    extras = activationInput or activationScale or activationOffset or featureOut or scaleOut
    need(not extras and activation == 0, "actType must be 0, and the activation lists NULL")
    a, b, y = _only("x", x), _only("weight", weight), _only("out", out)
    need(split_item in (2, 3), f"splitItem must be 2 or 3 for one output, not {split_item}")
    need(group_type in (SPLIT_M, SPLIT_K), f"groupType must be 0 or 2, not {group_type}")
    need(list_type in (ENDS, COUNTS), f"groupListType must be 0 or 1, not {list_type}")
    need(groupList, "groupList is NULL")
    assert groupList
    check("x", a, *FLOATS)
    check("weight", b, a.dtype)
    check("out", y, a.dtype)
    check("x", a, ranks=[2])
    check("weight", b, ranks=[3 if group_type == SPLIT_M else 2])
    need(a.shape[1] == b.shape[-2], f"K differs between x {a.shape} and weight {b.shape}")
    need(a.shape[1] or (group_type == SPLIT_M and not y.size), "K must not be 0")
    if not platform.is_950:
        check_inner("x", a)
        check_inner("weight", b)
    if group_type == SPLIT_M:
        biases = _only("bias", bias) if bias else None
        return _split_m(platform, a, b, biases, groupList, list_type, y)
    need(not bias, "groupType 2 takes no bias")
    need(a.transposed, f"groupType 2 needs x transposed, but it is {a.shape} by {a.strides}")
    need(not b.transposed, "groupType 2 needs a weight that is not transposed")
    check("out", y, shapes=[(_check_groups(groupList), a.shape[0], b.shape[1])])

    def run(kernel: Kernel) -> None:
        left, right = kernel.read(a), kernel.read(b)
        parts = _slices(kernel, groupList, list_type, len(right))
        kernel.write(y, np.stack([kernel.product(left[:, part], right[part]) for part in parts]))

    return Job([y], run)


def _split_m(
    platform: Platform,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: Tensor,
    kind: int,
    out: Tensor,
) -> Job:
    experts, _, n = weight.shape
    need(_check_groups(groups) == experts, f"groupList must have {experts} entries, as weight has")
    need(not x.transposed, "groupType 0 needs an x that is not transposed")
    check("out", out, shapes=[(x.shape[0], n)])
    usual = F16 if x.dtype == F16 else F32
    check("bias", bias, *((x.dtype, F32) if platform.is_950 else (usual,)), shapes=[(experts, n)])

    def run(kernel: Kernel) -> None:
        """Rows after the last group are left as they were."""
        rows, weights, result = kernel.read(x), kernel.read(weight), kernel.read(out)
        for expert, part in enumerate(_slices(kernel, groups, kind, len(rows))):
            sums = kernel.product(rows[part], weights[expert])
            if bias:
                sums += kernel.read(bias)[expert].astype(np.float32)
            result[part] = kernel.rounded(sums, out.dtype)

    return Job([out], run)


def add(
    platform: Platform,
    x: Tensor,
    weight: Tensor,
    groupList: Tensor,
    yRef: Tensor,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
) -> Job:
    platform.runs("aclnnGroupedMatmulAdd", *MODERN)
    flags = transpose_x and not transpose_weight and group_type == SPLIT_K
    need(flags, "transposeX, transposeWeight and groupType must be true, false and 2")
    check("x", x, F16, BF16)
    check("weight", weight, x.dtype)
    check("yRef", yRef, F32)
    for name, tensor in (("x", x), ("weight", weight)):
        check(name, tensor, ranks=[2])
        need(tensor.shape[1] <= 65535, f"the last axis of {name} is longer than 65535")
    (rows, m), n, experts = x.shape, weight.shape[1], _check_groups(groupList)
    need(weight.shape[0] == rows, f"the rows differ between x {x.shape} and weight {weight.shape}")
    check("yRef", yRef, shapes=[(experts, m, n), *([] if platform.is_950 else [(experts * m, n)])])

    def run(kernel: Kernel) -> None:
        left, right = kernel.read(x), kernel.read(weight)
        sums = kernel.read(yRef).reshape(experts, m, n)
        for expert, part in enumerate(_slices(kernel, groupList, ENDS, rows)):
            sums[expert] += kernel.product(left[part].T, right[part])

    return Job([yRef], run)
