"""Pickles of format 1 may name `Plan` in this module."""

from npumat._ops.plans import Plan

__all__ = ["Plan"]
