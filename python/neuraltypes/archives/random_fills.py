"""A queue of the random initialisations that a constructor asked for, most of which never need to run."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage


def new_storage(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


@dataclass
class _Fill:
    storage: weakref.ref[UntypedStorage]
    nbytes: int
    dtype: torch.dtype
    layout: tuple[int, torch.Size, tuple[int, ...]]
    run: Callable[[Tensor], object]
    mark: bytes
    """The generator's state in place of the one that running this would have left."""


class RandomFills:
    """Fills run in order, from the generator's state at the time, so each gives what it would have.

    Seeding, saving and restoring the generator cannot be intercepted. So each postponed fill moves it to a
    mark, and a state that is not the latest mark shows that the constructor has set it.
    """

    def __init__(self) -> None:
        self.waiting: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        """Where in the queue each storage's needed fills start. Drop a storage that has been overwritten."""
        self._queue: list[_Fill] = []
        self._start = torch.get_rng_state()
        self._true_states: dict[bytes, Tensor] = {}

    def postpone(self, tensor: Tensor, run: Callable[[Tensor], object]) -> None:
        if not self._queue or self._queue[-1].mark != _state():
            self.catch_up()
            self._start = torch.get_rng_state()
        torch.rand(61, device="cpu")  # a count of draws that no constructor is likely to make by itself
        storage = tensor.untyped_storage()
        layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        self.waiting.setdefault(storage, len(self._queue))
        self._queue.append(_Fill(weakref.ref(storage), storage.nbytes(), tensor.dtype, layout, run, _state()))

    def catch_up(self) -> None:
        """Run the whole queue, which leaves the generator as if nothing had been postponed."""
        mark, state = _state(), torch.get_rng_state()
        torch.set_rng_state(self._start)
        for index, fill in enumerate(self._queue):
            storage = self._needy(index)
            # A fill that nothing needs still moves the generator on.
            storage = new_storage(fill.nbytes) if storage is None else storage
            with torch._C._DisableFuncTorch():  # its first reader may be inside vmap, which forbids draws
                fill.run(torch.empty(0, dtype=fill.dtype, device="cpu").set_(storage, *fill.layout))
            self._true_states[fill.mark] = torch.get_rng_state()
        torch.set_rng_state(self._true_states.get(mark, state))
        self._queue.clear()
        self.waiting.clear()

    def finish(self) -> None:
        """Run the queue as far as the last fill that is still needed."""
        while self._queue and self._needy(len(self._queue) - 1) is None:
            dropped = self._queue.pop()
            if self._queue:  # so that later draws do not repeat the numbers of the fills that do run
                self._queue[-1].mark = dropped.mark
        self.catch_up()

    def _needy(self, index: int) -> UntypedStorage | None:
        storage = self._queue[index].storage()
        return storage if storage is not None and self.waiting.get(storage, index + 1) <= index else None


def _state() -> bytes:
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)
