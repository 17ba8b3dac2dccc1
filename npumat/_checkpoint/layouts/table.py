"""The table of layouts. A new one is a row here, and a function that builds its weight.

If its writer has a config of its own, add a reader to `METHODS` in config/methods.py. The reader
gives each layer a scheme, and a row lists the schemes that it serves.

The rows that docs/checkpoints.md calls checked against sources only follow those of transformers
5.27.1, vLLM's and TensorRT-LLM's loaders for params.json, DeepSeek-V3's convert.py (stacked FP8
experts, Mistral, DeepSeek and MiniMax), vllm-ascend 0.23.0 (msmodelslim) and mlx-lm 0.32.2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from npumat._checkpoint.config import NO_CONFIG, Settings
from npumat._checkpoint.layouts import floats, integers
from npumat._checkpoint.layouts.parts import Parts
from npumat._checkpoint.recipe import Value


class Kind(NamedTuple):
    """A tensor of a layer: its role, which is the end of its name, and the types it may have."""

    role: str
    types: tuple[str, ...]


class Layout(NamedTuple):
    #: It is read only where the config gives the layer one of these.
    schemes: tuple[str, ...]
    codes: Kind
    scale: Kind
    build: Callable[[Parts, Settings], Value]
    #: The roles of its other tensors.
    needs: tuple[str, ...] = ()
    may_have: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.codes.role, self.scale.role, *self.needs, *self.may_have)


WORDS = ("I32", "U32")
FLOATS = ("F16", "BF16", "F32")
#: Powers of two, or their bits.
E8M0 = ("F8_E8M0", "U8")
E4M3 = ("F8_E4M3",)

QWEIGHT = Kind("qweight", WORDS)
INT8 = Kind("weight", ("I8",))
FP8 = Kind("weight", ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"))
MXFP8 = Kind("weight", ("F8_E4M3", "F8_E5M2"))
FP4 = Kind("weight", ("I8", "U8", "F4"))
PACKED_INTEGERS = Kind("weight_packed", WORDS)
PACKED_FP4 = Kind("weight_packed", ("U8",))
MLX_WORDS = Kind("weight", WORDS)

_GROUPS = ("weight_zero_point", "weight_g_idx")
#: Where the names of compressed-tensors' packed layers are enough.
_OPEN = (NO_CONFIG, "fp8", "mxfp4")

# fmt: off
LAYOUTS = (
    # AutoAWQ, GPTQ and AutoRound
    Layout(("awq", NO_CONFIG), QWEIGHT, Kind("scales", FLOATS), integers.awq,
           ("qzeros",), ("g_idx",)),
    Layout(("gptq",), QWEIGHT, Kind("scales", FLOATS), integers.gptq, ("qzeros",), ("g_idx",)),
    # compressed-tensors
    Layout(("ct-int", *_OPEN), PACKED_INTEGERS, Kind("weight_scale", FLOATS), integers.packed,
           ("weight_shape",), _GROUPS),
    Layout(("ct-int", "fp8"), INT8, Kind("weight_scale", FLOATS), integers.int8, (), _GROUPS),
    Layout(("ct-float", *_OPEN), PACKED_FP4, Kind("weight_scale", E8M0), floats.mxfp4,
           (), ("weight_shape",)),
    Layout(("ct-float",), PACKED_FP4, Kind("weight_scale", E4M3), floats.compressed_nvfp4,
           ("weight_global_scale",), ("weight_shape",)),
    # ModelOpt's NVFP4
    Layout(("modelopt-nvfp4",), FP4, Kind("weight_scale", E4M3), floats.modelopt_nvfp4,
           ("weight_scale_2",)),
    # FP8 of compressed-tensors and ModelOpt, then of transformers, Mistral and DeepSeek
    Layout(("ct-float", "modelopt-fp8", "fp8"), FP8, Kind("weight_scale", FLOATS), floats.fp8),
    Layout(("ct-float", "fp8"), FP8, Kind("weight_scale_inv", FLOATS + E8M0), floats.fp8),
    Layout(("fp8",), FP8, Kind("qscale_weight", FLOATS), floats.fp8),
    Layout(("fp8",), FP8, Kind("scale", FLOATS + E8M0), floats.fp8),
    # MXFP8 of compressed-tensors and ModelOpt, then of MiniMax
    Layout(("ct-float", "mxfp8", "fp8"), MXFP8, Kind("weight_scale", E8M0), floats.mxfp8),
    Layout(("mxfp8",), MXFP8, Kind("weight_scale_inv", E8M0), floats.mxfp8),
    # DeepSeek's MXFP4 experts, under its own names and under those of transformers
    Layout(("fp8",), FP4, Kind("scale", E8M0), floats.mxfp4),
    Layout(("fp8",), FP4, Kind("weight_scale_inv", E8M0), floats.mxfp4),
    # gpt-oss, whose experts keep this layout whatever becomes of its other layers
    Layout(("awq", "gptq", "ct-int", "ct-float", "modelopt-fp8", *_OPEN), Kind("blocks", ("U8",)),
           Kind("scales", E8M0), floats.blocks),
    # MLX
    Layout(("mlx-affine",), MLX_WORDS, Kind("scales", FLOATS), integers.mlx, ("biases",)),
    Layout(("mlx-mxfp4",), MLX_WORDS, Kind("scales", E8M0), floats.mxfp4),
    Layout(("mlx-mxfp8",), MLX_WORDS, Kind("scales", E8M0), floats.mxfp8),
    Layout(("mlx-nvfp4",), MLX_WORDS, Kind("scales", ("U8",)), floats.nvfp4),
    # msmodelslim's W8A8, static and then dynamic
    Layout(("msmodelslim", NO_CONFIG), INT8, Kind("deq_scale", (*FLOATS, "I64", "U64")),
           integers.static_w8a8, ("input_scale",), ("weight_scale", "weight_offset")),
    Layout(("msmodelslim",), INT8, Kind("weight_scale", FLOATS), integers.dynamic_w8a8,
           (), ("weight_offset",)),
)
# fmt: on
