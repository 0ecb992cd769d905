"""Reads an archive's weights, checking the CRC of every byte.

torch's reader skips the CRCs, and puts each tensor in new memory, from which it is copied into the model.
So torch is left to unpickle, and the bytes of large tensors are read here, wherever they are wanted.
"""

import ctypes
import io
import pickle
import re
import struct
import sys
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from neuraltypes.archives.archive import Archive
from neuraltypes.archives.layout import WEIGHTS
from neuraltypes.archives.members import Window
from neuraltypes.archives.random_fills import new_storage
from neuraltypes.models.errors import ArchiveError, UntrustedError

_CHUNK = 2**19  # is still in the processor's cache when its CRC is taken
_LARGE = 2**14
_LOCAL_HEADER = struct.Struct("<26xHH")
_DATA_BLIND_REBUILDERS = {b"_rebuild_tensor_v2", b"_rebuild_tensor_v3", b"_rebuild_parameter"}


@dataclass(frozen=True)
class Record:
    """A stored entry of the checkpoint's zip file."""

    start: int
    size: int
    crc: int | None


class Checkpoint:
    def __init__(self, archive: Archive) -> None:
        self.source, self._member = archive.source, archive.weights()
        self._file = self._member.open()
        self.unread: WeakKeyDictionary[UntypedStorage, Record] = WeakKeyDictionary()
        """The storages that `outline` left without their bytes."""
        self._unchecked: set[Record] = set()

    def outline(self) -> dict[str, Any]:
        """The state dict on the CPU. The storages in `unread` are allocated, but hold nothing yet."""
        with self._explaining():
            file = _Skipping(self._member.open(), self._large_records())

            def note(storage: UntypedStorage, _location: str) -> UntypedStorage:
                if file.skipped is not None:
                    if file.skipped.size != storage.nbytes():  # what keeps `_read` inside the storage
                        raise self._damage("a tensor and its data differ in size")
                    self.unread[storage], file.skipped = file.skipped, None
                return storage

            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                state = torch.load(file, map_location=note, weights_only=True, mmap=False)  # type: ignore[arg-type]
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise ArchiveError(f"{self.source}: {WEIGHTS} holds a {type(state).__name__}, not a state dict")
        return state  # type: ignore[return-value]

    def verify(self) -> None:
        """Check every CRC, without unpickling anything."""
        with self._explaining():
            self._large_records()
        self.fill_all()

    def fill(self, storage: UntypedStorage) -> None:
        """Give a storage its bytes, if it lacks them."""
        if (record := self.unread.pop(storage, None)) is not None:
            self._read(record, storage.data_ptr())

    def fill_all(self) -> None:
        """Fill the storages that are still in use, and check the records that nothing has read."""
        for storage in list(self.unread):
            self.fill(storage)
        for record in list(self._unchecked):
            self._read(record, None)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Do `target.copy_(source)` for a source that is `unread`, and stays so."""
        record = self.unread[source.untyped_storage()]
        if source.nbytes == record.size and _is_bytewise(target, source):
            self._read(record, target.data_ptr())
        elif source.nbytes < record.size:  # one of several views, which share one reading
            self.fill(source.untyped_storage())
            target.copy_(source)
        else:
            scratch = new_storage(record.size)
            self._read(record, scratch.data_ptr())
            layout = source.storage_offset(), source.shape, source.stride()
            target.copy_(source.new_empty(0).set_(scratch, *layout))

    def _large_records(self) -> dict[int, Record]:
        """Check the small records, and return the large ones by where they start."""
        if self._file.read(4) != b"PK\x03\x04":
            return {}  # the format before torch 1.6, which has no checksums
        with zipfile.ZipFile(self._file) as zipped:
            entries = {entry.filename.partition("/")[2]: entry for entry in zipped.infolist()}
            if sum(entry.compress_size for entry in entries.values()) > self._file.size:
                raise self._damage("its records overlap")
            has_crcs = entries["data.pkl"].CRC != 0  # torch can be told to leave them out
            records = {}
            for name, entry in entries.items():
                if entry.compress_type == zipfile.ZIP_STORED:
                    records[name] = self._record(entry, has_crcs)
                else:
                    zipped.read(entry)
        large = {
            n: record for n, record in records.items() if n.startswith("data/") and record.size >= _LARGE
        }
        if not self._unpickles_blindly(records):
            large = {}
        for name in records.keys() - large.keys():
            self._read(records[name], None)
        self._unchecked = set(large.values())
        return {record.start: record for record in large.values()}

    def _record(self, entry: zipfile.ZipInfo, has_crc: bool) -> Record:
        self._file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        return Record(self._file.tell() + sum(lengths), entry.file_size, entry.CRC if has_crc else None)

    def _unpickles_blindly(self, records: Mapping[str, Record]) -> bool:
        """Sparse and quantized tensors, subclasses and swapped bytes need their data while unpickling."""

        def content(name: str) -> bytes:
            self._file.seek(records[name].start)
            return self._file.read(min(records[name].size, self._file.size))

        if "data.pkl" not in records:
            return False
        order = content("byteorder") if "byteorder" in records else b"little"
        rebuilders = set(re.findall(rb"_rebuild_\w+", content("data.pkl")))
        return order == sys.byteorder.encode() and rebuilders <= _DATA_BLIND_REBUILDERS

    def _read(self, record: Record, address: int | None) -> None:
        """Check a record, and put it at `address`, where the caller has room for `record.size` bytes."""
        room: Any
        if address is None:
            room = bytearray(min(record.size, _CHUNK))
        else:
            room = (ctypes.c_char * record.size).from_address(address)
        view, crc, count = memoryview(room).cast("B"), 0, 0
        self._file.seek(record.start)
        for start in range(0, min(record.size, self._file.size), _CHUNK):
            chunk = view[0 if address is None else start :][: min(_CHUNK, record.size - start)]
            count += self._file.readinto(chunk)
            crc = zlib.crc32(chunk, crc)
        if count != record.size or record.crc not in (None, crc):
            raise self._damage("a checksum does not match")
        self._unchecked.discard(record)

    def _damage(self, detail: object) -> ArchiveError:
        return ArchiveError(f"{self.source}: {WEIGHTS} is damaged ({detail}): copy or download it again")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ArchiveError, MemoryError:
            raise
        except pickle.UnpicklingError as error:
            if "zipfile format" in str(error):
                raise ArchiveError(
                    f"{self.source}: {WEIGHTS} is damaged, or is in the format from before torch 1.6, which "
                    "this torch cannot load safely. Restore it with torch 2.14 or older, and save it again"
                ) from None
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named is None:
                raise self._damage("it is no checkpoint of tensors") from error
            raise UntrustedError(
                f"{self.source}: {WEIGHTS} holds a {named[1]}, but only tensors and plain data are loaded. "
                f"If you trust it, restore inside torch.serialization.safe_globals([{named[1]}])"
            ) from None
        except Exception as error:  # zipfile, torch and pickle raise nearly every kind on bad bytes
            raise self._damage(str(error).partition("\n")[0] or type(error).__name__) from error


class _Skipping(io.RawIOBase):
    """A file that only pretends to read a large record, and says which one it was."""

    def __init__(self, file: Window, records: Mapping[int, Record]) -> None:
        self._file, self._records = file, records
        self.skipped: Record | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        record = self._records.get(self._file.tell())
        self.skipped = record if record is not None and record.size == len(buffer) else None
        if self.skipped is None:
            return self._file.readinto(buffer)
        self._file.seek(self.skipped.size, io.SEEK_CUR)
        return self.skipped.size


def _is_bytewise(target: Tensor, source: Tensor) -> bool:
    """Whether copying the one to the other copies bytes from one address to another."""
    return (
        target.is_cpu
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and all(t.is_contiguous() and not t.is_conj() and not t.is_neg() for t in (target, source))
        and target.untyped_storage().nbytes() >= target.storage_offset() * target.itemsize + target.nbytes
    )
