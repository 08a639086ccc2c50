"""What the pipelines share: a call as the kernels see it, and the passes around them."""
