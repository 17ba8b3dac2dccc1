"""Grouped (mixture-of-experts) products."""

from npumat._ops.grouped.backward import grouped_matmul_backward
from npumat._ops.grouped.forward import grouped_matmul
from npumat._ops.grouped.prepared import PreparedGrouped, prepare_grouped

__all__ = ["PreparedGrouped", "grouped_matmul", "grouped_matmul_backward", "prepare_grouped"]
