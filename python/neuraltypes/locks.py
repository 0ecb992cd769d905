"""A lock that a forked child can use."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """Return a lock that `fork` waits for. A child could never take one that another thread had held."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no `fork`.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
