"""The errors that are particular to millpond."""


class OutOfMemoryError(MemoryError):
    """A request does not fit. The pool is unharmed, and smaller requests work."""


class DeviceError(RuntimeError):
    """A device is missing or has failed, or cannot do what was asked."""


class InstallError(RuntimeError):
    """A library cannot be put on the pool. Nothing was changed."""


class PeerGoneError(RuntimeError):
    """The process that shared an array ended before it was opened, or before it was written."""


class NoInterfaceError(BufferError, AttributeError):
    """The CUDA array interface cannot describe an array, so `hasattr` says that it has none."""
