"""Quantised arrays."""
