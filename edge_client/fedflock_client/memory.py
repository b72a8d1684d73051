"""Giving freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """glibc keeps what training has freed, and then maps a large update on top of it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
