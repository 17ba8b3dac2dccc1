"""Times npumat beside its peers: `python -m benchmarks`."""
