"""The planners of attention's main kernels."""
