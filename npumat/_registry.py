"""Pickles of format 1 may name `device` in this module."""

from npumat._devices.registry import device

__all__ = ["device"]
