"""Builds every product from a backend's primitive ones. Pure: nothing here touches a device.

Both operands are held with the summed axis last, A as [M,K] and B as [N,K], so that one piece of
code serves both sides.
"""
