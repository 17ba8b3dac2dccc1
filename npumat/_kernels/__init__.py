"""Host kernels. Each is C where that was built, with a NumPy twin that gives the same answers."""
