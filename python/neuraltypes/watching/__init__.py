"""`watch`: looks hard at a few steps of a real training loop, and is absent from the rest."""

from neuraltypes.watching.block import watch
from neuraltypes.watching.watch_report import WatchReport

__all__ = ["WatchReport", "watch"]
