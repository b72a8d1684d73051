import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """Release the memory that glibc keeps after training, before a large update adds to it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
