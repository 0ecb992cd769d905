"""`watch`: follows every operation of a few steps of a training loop, and only counts the others."""

from neuraltypes.watching.block import watch
from neuraltypes.watching.watch_report import WatchReport

__all__ = ["WatchReport", "watch"]
