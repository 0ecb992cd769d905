"""The base of both readers of weights. It reads each tensor only when it is needed, and checks its CRC.

The libraries' own readers check no checksums, and put every tensor in new memory, from which it is copied
into the model. Here a reader first gives an *outline*: the state dict, with its large tensors allocated but
not filled. Their bytes are then read straight into the model, so a restore needs no second copy of them.
"""

import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from neuraltypes.archives.background import in_background
from neuraltypes.archives.members import Member
from neuraltypes.archives.portable_state import State
from neuraltypes.archives.progress import Advance, showing_progress
from neuraltypes.archives.tensor_memory import is_packed, memory_of
from neuraltypes.models.errors import ArchiveError

_CHUNK = 2**22
_WORTH_A_THREAD = 2**24


@dataclass(frozen=True)
class Record:
    """A range of the file, such as the bytes of one storage."""

    start: int
    size: int
    crc: int | None
    seed: int = 0
    """The value from which the CRC starts."""


class WeightsReader(ABC):
    def __init__(self, source: str, name: str, member: Member) -> None:
        self.source, self.size = source, member.size
        self._name, self._member, self._version = name, member, member.version()
        self.unread: WeakKeyDictionary[UntypedStorage, Record] = WeakKeyDictionary()
        """The storages that `outline` has allocated, but not filled. Nothing may look at their values."""
        self.omits_ties = False
        """Whether the file has only one of the names of a tied tensor, and does not say which it lacks."""
        self._unchecked: set[Record] = set()
        self._advance: Advance = lambda count: None

    @abstractmethod
    def outline(self) -> State:
        """The state dict on the CPU. This also finds the records that `check` goes through."""

    @abstractmethod
    def verify(self) -> None:
        """Check every checksum, without unpickling anything."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Put this around the work that follows `outline`. It raises at the end if a checksum was wrong.

        A thread checks the records meanwhile, which also has the disk busy while a constructor runs.
        """
        stop = threading.Event()
        records = sorted(self._unchecked, key=lambda record: record.start, reverse=True)
        wanted = (record for record in records if not stop.is_set() and self.size >= _WORTH_A_THREAD)
        with showing_progress("Restoring", sum(record.size for record in records)) as self._advance:
            checker = in_background(partial(self._check, wanted))
            try:
                yield
                self.check()
            finally:
                stop.set()
                checker.exception()  # A record that failed there is still unchecked, so `check` has raised.

    def check(self) -> None:
        """Check the records that have not been checked yet."""
        self._check(sorted(self._unchecked.copy(), key=lambda record: record.start))
        if self._member.version() != self._version:
            raise ArchiveError(f"{self.source} was changed while it was being read")

    def fill(self, storage: UntypedStorage) -> None:
        """Give a storage its bytes, if it lacks them."""
        if (record := self.unread.pop(storage, None)) is not None:
            self._read(record, memory_of(storage))

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Do `target.copy_(source)` for a tensor of the outline, if possible without filling it."""
        record = self.unread.get(source.untyped_storage())
        if record is None or source.nbytes < record.size:  # several views share one reading
            self.fill(source.untyped_storage())
            target.copy_(source)
        elif (
            is_packed(target)
            and is_packed(source)
            and (target.dtype, target.nbytes) == (source.dtype, record.size)
        ):
            self._read(record, memory_of(target))
        else:
            scratch = torch.empty(record.size, dtype=torch.uint8, device="cpu").untyped_storage()
            self._read(record, memory_of(scratch))
            values = source.new_empty(0).set_(scratch, source.storage_offset(), source.shape, source.stride())
            values = values.conj() if source.is_conj() else values
            target.copy_(-values if source.is_neg() else values)

    def _check(self, records: Iterable[Record]) -> None:
        scratch = memoryview(bytearray(min(self.size, _CHUNK)))
        for record in records:
            if record in self._unchecked:
                self._read(record, scratch, keeps=False)

    def _read(self, record: Record, room: memoryview, *, keeps: bool = True) -> None:
        """Read a record into `room`, and check it. Unless it `keeps` the bytes, `room` may be smaller."""
        if record.start + record.size > self.size:
            raise self._damage("it is cut short")
        file, crc = self._member.open(), record.seed
        needs_check = record.crc is not None and record in self._unchecked
        file.seek(record.start)
        for start in range(0, record.size if keeps or needs_check else 0, _CHUNK):
            chunk = room[start if keeps else 0 :][: min(_CHUNK, record.size - start)]
            if file.readinto(chunk) != len(chunk):
                raise self._damage("it is cut short")
            if needs_check:
                crc = zlib.crc32(chunk, crc)
            self._advance(len(chunk) * (keeps + needs_check) // 2)  # checking is half of the work
        if needs_check and crc != record.crc:
            raise self._damage("a checksum does not match")
        self._unchecked.discard(record)

    def _damage(self, detail: object) -> ArchiveError:
        return ArchiveError(f"{self.source}: {self._name} is damaged ({detail}): copy or download it again")
