"""What the name of a tensor tells about it, whoever wrote it.

A role is the end of a name, after the name of the layer: `bias`, `weight_scale`, `lora_A.weight`.
"""

from __future__ import annotations

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


#: Whole roles that have no bearing on a weight's values.
UNRELATED = _any(
    "(e_score_correction_|expert_|[qkv]_)?bias",
    "running_(mean|var)|num_batches_tracked|position_ids|tid2eid",
    "logit_scale|scale_shift_table",
)
#: Whole roles that, beside a known layout, say how a layer's inputs or outputs are rounded.
#: Elsewhere they may be the weight's own: MLC keeps `q_weight` with `q_scale`.
OF_ACTIVATIONS = _any(
    "(q|k|v|kv|kv_cache|prob)_(scale|zero_point|offset)",
    "(input|output|act|activation)_(global_)?(scale|zero_point|offset|amax)(_ub|_inv)?",
    r"(input|output)_quantizer\._?amax",
    "qscale_act|scale_input|quant_bias",
)
#: Whole roles that change nothing as long as they hold only zeros.
ZERO_POINTS = _any("weight_(zero_point|zp|offset)")

#: The rest are searched for anywhere in a role. A layer transforms its input, or adds a term.
TRANSFORM = _any("pre_quant|mul_scale|smooth|rotat|hadamard|(left|right|diag)_trans|low_?rank")
CORRECTION = _any("lora|eora|adapter|outlier")
CODEBOOK = _any("codebook|centroid|quant_map|(^|_)lut($|_)|lookup")
#: What turns codes into values.
SCALE = _any(
    "scal(e|ing)|zero|absmax|amax|quant_state|biases|offset|^scb$|(^|_)(zp|sf|delta)$",
    CODEBOOK.pattern,
)
#: Tensors that are a layer's weight, though not called `weight`.
WEIGHT = _any(r"weight|kernel|(^|_)(w\d?|wq|qw|codes?|q?data|packed|quantized|qidxs|trellis)($|_)")
#: Integers that count or point, rather than stand for real numbers.
INDEX = _any("(^|_)(ids?|idx|index|indices|mask|map|table|shape|perm|bias|labels?)($|_)|tid2eid")
#: The names under which a module that adds a step to a layer keeps that layer.
WRAPPED = ("linear", "base_layer", "orig_layer", "module")


def is_harmless(role: str) -> bool:
    return bool(UNRELATED.fullmatch(role) or OF_ACTIVATIONS.fullmatch(role))
