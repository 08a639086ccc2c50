"""The emulator's one exception."""


class KernelError(Exception):
    """A kernel does not build, or does something that would hang, fault or race on a GPU."""
