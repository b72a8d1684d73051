"""Emulated links: their settings (`Link`) and their seeded behaviour over time (`Channel`).

The shaper runs beside every device, so nothing here imports numpy or torch.
"""

from fedflock_common.links.channel import DIRECTIONS, Channel, Direction
from fedflock_common.links.link import PRESETS, Link

__all__ = ["DIRECTIONS", "PRESETS", "Channel", "Direction", "Link"]
