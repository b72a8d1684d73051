"""Reads users' own files into samples that mean the same on every device.

Each device opens a `Source` and sends its `Description`. From these the server makes one `Layout`,
which each source uses to produce `Samples`. Importing this package needs only the base install.
"""

from fedflock_common.data.own_data.agreement import negotiate_layout
from fedflock_common.data.own_data.builtin import builtin_layout
from fedflock_common.data.own_data.description import Description
from fedflock_common.data.own_data.layout import Layout
from fedflock_common.data.own_data.source import Source, open_source
from fedflock_common.data.own_data.spec import OwnData

__all__ = [
    "Description",
    "Layout",
    "OwnData",
    "Source",
    "builtin_layout",
    "negotiate_layout",
    "open_source",
]
