"""Emulated links: what a user writes (`Link`) and the seeded model that follows (`Channel`).

The shaper runs beside every device, so nothing here imports numpy or torch.
"""

from fedflock_common.links.channel import DIRECTIONS, Channel, Direction
from fedflock_common.links.link import PRESETS, Link

__all__ = ["DIRECTIONS", "PRESETS", "Channel", "Direction", "Link"]
