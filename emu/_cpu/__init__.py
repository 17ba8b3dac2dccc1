"""The CPU backend, which is the device `emu`."""
