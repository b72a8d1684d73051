"""The systems that fedflock supports.

deploy/install_torch.py runs this file before anything is installed, so it needs only the standard
library, and works on Python 3.7.
"""

from __future__ import annotations

import os
import platform
import sys

_SUPPORTED = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")}


def unsupported_reason() -> str | None:
    """Say why this machine is not supported and what to use instead, or return None."""
    system, machine = platform.system(), platform.machine()
    if os.environ.get("FEDFLOCK_ANY_SYSTEM"):
        return None
    if tuple(sys.version_info) < (3, 10):
        return f"Python {platform.python_version()} is not supported; use 3.10 or later"
    if system == "Windows":
        cause = "Windows is not supported; use WSL 2 or Docker"
    elif sys.maxsize < 2**32:  # a 32-bit Raspberry Pi OS runs on a 64-bit kernel
        cause = "a 32-bit system is not supported, as PyTorch has no build for it"
    elif (system, machine) not in _SUPPORTED:
        cause = f"{system.replace('Darwin', 'macOS')} on {machine} is not supported"
    else:
        return None
    return (
        f"{cause}. fedflock runs on 64-bit Linux for x86 and ARM, and on macOS for Apple silicon. "
        "To try it here anyway, set FEDFLOCK_ANY_SYSTEM=1"
    )
