"""The progress bar of a long save or restore."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuraltypes.archives.background import in_background

type Advance = Callable[[int], object]
"""Called with the number of bytes done since the last call."""

_LARGE = 2**28
"""A bar for this many bytes appears at once. Any other appears after a second."""


@contextmanager
def showing_progress(title: str, total: int) -> Iterator[Advance]:
    """Draw a bar on standard error if that is a terminal, and erase it at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    delay = 0 if total >= _LARGE else 1
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=delay, leave=False) as bar:
        yield lambda count: bar.update(min(count, total - bar.n))


@contextmanager
def following(folder: Path, advance: Advance) -> Iterator[None]:
    """Report how the files in a folder grow, while a library that reports nothing writes them."""
    done = threading.Event()

    def follow() -> None:
        reported = 0
        while not done.wait(0.1):
            with suppress(OSError):  # a file was renamed
                written = sum(file.stat().st_blocks * 512 for file in folder.iterdir())
                advance(written - reported)
                reported = written

    follower = in_background(follow)
    try:
        yield
    finally:
        done.set()
        follower.exception()  # waits for it
