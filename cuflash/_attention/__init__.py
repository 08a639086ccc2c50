"""Attention: its arguments, the NumPy path, and the planners of its kernels."""
