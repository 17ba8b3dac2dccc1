"""Finds the GPUs, and what their dot-product hardware can do."""
