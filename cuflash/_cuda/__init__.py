"""The runtime: it takes in arrays, compiles kernels and launches plans."""
