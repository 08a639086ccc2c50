"""Softmax: its arguments, the NumPy path, and the planner of its kernels."""
