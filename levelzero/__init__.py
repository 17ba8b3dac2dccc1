"""Intel GPUs through oneAPI Level Zero."""
