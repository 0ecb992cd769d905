"""A queue of the random initialisations that a constructor asked for, most of which never need to run."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage


def new_storage(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


@dataclass(frozen=True)
class _Fill:
    storage: weakref.ref[UntypedStorage]
    nbytes: int
    dtype: torch.dtype
    layout: tuple[Any, ...]
    run: Callable[[Tensor], object]


class RandomFills:
    """Fills run in order, from the generator's state at the time, so each gives what it would have."""

    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The storages that still need their fills. Drop one that has been overwritten."""
        self._queue: list[_Fill] = []
        self._start = self._mark = torch.get_rng_state()

    def postpone(self, tensor: Tensor, run: Callable[[Tensor], object]) -> None:
        if self._queue and self._was_reseeded():
            self.catch_up()
        if not self._queue:
            self._start = torch.get_rng_state()
            torch.rand((), device="cpu")  # so that even going back to the same seed shows
            self._mark = torch.get_rng_state()
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._queue.append(_Fill(weakref.ref(storage), storage.nbytes(), tensor.dtype, layout, run))
        self.waiting.add(storage)

    def catch_up(self) -> None:
        """Run the whole queue, which leaves the generator as if nothing had been postponed."""
        if not self._queue:
            return
        reseeded = torch.get_rng_state() if self._was_reseeded() else None
        torch.set_rng_state(self._start)
        for fill in self._queue:
            storage = fill.storage()
            if storage is None or storage not in self.waiting:
                storage = new_storage(fill.nbytes)  # only to move the generator on
            fill.run(torch.empty(0, dtype=fill.dtype, device="cpu").set_(storage, *fill.layout))
        if reseeded is not None:
            torch.set_rng_state(reseeded)
        self._queue.clear()
        self.waiting.clear()

    def finish(self) -> None:
        """Run the queue as far as the last fill that is still needed."""
        while self._queue and self._queue[-1].storage() not in self.waiting:
            self._queue.pop()
        self.catch_up()

    def _was_reseeded(self) -> bool:
        return not torch.equal(torch.get_rng_state(), self._mark)
