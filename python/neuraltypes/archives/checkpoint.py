"""Reads and writes the weights in the format of `torch.save`: a zip file with a pickle and the storages."""

import hashlib
import io
import pickle
import pickletools
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import UntypedStorage

from neuraltypes.archives.members import Member, Window
from neuraltypes.archives.portable_state import State, metadata_of, refused_class, with_metadata
from neuraltypes.archives.tensor_memory import is_dense
from neuraltypes.archives.weights import Record, WeightsReader
from neuraltypes.models.errors import ArchiveError, UntrustedError

_LARGE = 2**14
_LOCAL_HEADER = struct.Struct("<26xHH")
_DEFERRABLE_GLOBALS = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v2|tensor_v3|parameter)"
    r"|torch(\.storage)? \w+Storage|torch (b?float|u?int|complex)\d\w*"
)
"""What a pickle may name if its tensors are to be filled later: none of these looks at a tensor's values."""
_SAFE_PROTOCOLS = 2, 3


class CheckpointReader(WeightsReader):
    def __init__(self, source: str, name: str, member: Member, checksum: str | None = None) -> None:
        """`checksum` is the `frame_checksum` that the file must have."""
        super().__init__(source, name, member)
        self._checksum = checksum
        self._protocol = 2

    def outline(self) -> State:
        with self._explaining():
            file = _Skipping(self._member.open(), self._large_records())

            def note(storage: UntypedStorage, _location: str) -> UntypedStorage:
                if file.skipped is not None:
                    if file.skipped.size != storage.nbytes():
                        raise self._damage("a tensor and its data differ in size")
                    self.unread[storage], file.skipped = file.skipped, None
                return storage

            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                state = torch.load(file, map_location=note, weights_only=True, mmap=False)  # type: ignore[arg-type]
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise ArchiveError(
                f"{self.source}: {self._name} holds a {type(state).__name__}, not a state dict"
            )
        return state  # type: ignore[return-value]

    def verify(self) -> None:
        with self._explaining():
            self._large_records()
        self.check()

    def _large_records(self) -> dict[int, Record]:
        """Check the records that torch will read, and return the others by where they start."""
        file = self._member.open()
        head = file.read(4)
        if head != b"PK\x03\x04" and self._checksum is None:
            self._protocol = _protocol(head)
            return {}  # the format before torch 1.6, which has no checksums
        records, pickled, order = _records(file)
        if self._checksum not in (None, _frame_checksum(file, records)):
            raise self._damage("a checksum does not match")
        self._protocol = _protocol(pickled)
        can_wait = order == sys.byteorder.encode() and _ignores_values(pickled)
        large = {
            r for name, r in records.items() if can_wait and name.startswith("data/") and r.size >= _LARGE
        }
        self._unchecked = set(records.values())
        self._check(self._unchecked - large)
        return {record.start: record for record in large}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        where = f"{self.source}: {self._name}"
        try:
            yield
        except ArchiveError, MemoryError:
            raise
        except pickle.UnpicklingError as error:
            if "zipfile format" in str(error):
                raise ArchiveError(
                    f"{where} is damaged, or is in the format from before torch 1.6, which "
                    "this torch cannot load safely. Restore it with torch 2.14 or older, and save it again"
                ) from None
            if self._protocol not in _SAFE_PROTOCOLS:
                raise ArchiveError(
                    f"{where} was written with pickle protocol {self._protocol}, which torch cannot load "
                    "safely. If you trust it, load it with torch.load(weights_only=False), and write it "
                    "again with torch.save's default protocol"
                ) from None
            if (name := refused_class(error)) is None:
                raise self._damage("it is no checkpoint of tensors") from error
            raise UntrustedError(
                f"{where} holds a {name}, but only tensors and plain data are loaded. "
                f"If you trust it, restore inside torch.serialization.safe_globals([{name}])"
            ) from None
        except Exception as error:  # zipfile, torch and pickle raise nearly every kind on bad bytes
            raise self._damage(str(error).partition("\n")[0] or type(error).__name__) from error


def write_checkpoint(state: State, write: Callable[[Any], object]) -> None:
    """Give the bytes of `torch.save(state)`, with their CRCs, to `write`."""
    computed_crcs = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    sink = _Sink(write)
    try:
        torch.save(_with_one_dtype_per_storage(state), sink)  # type: ignore[arg-type]
    finally:
        torch.serialization.set_crc32_options(computed_crcs)
    if sink.error is not None:
        raise sink.error


def frame_checksum(file: Window) -> str:
    """The SHA-256 of all that lies between a checkpoint's records. That includes the CRC of each record."""
    return _frame_checksum(file, _records(file)[0])


def _frame_checksum(file: Window, records: Mapping[str, Record]) -> str:
    digest, position = hashlib.sha256(), 0
    for start, size in [*sorted((record.start, record.size) for record in records.values()), (file.size, 0)]:
        file.seek(position)
        digest.update(file.read(max(0, min(start, file.size) - position)))
        position = start + size
    return digest.hexdigest()


def _records(file: Window) -> tuple[dict[str, Record], bytes, bytes]:
    """The zip file's uncompressed entries by name, its pickle and its byte order."""
    with zipfile.ZipFile(file) as zipped:
        entries = {entry.filename.partition("/")[2]: entry for entry in zipped.infolist()}
        if sum(entry.compress_size for entry in entries.values()) > file.size:
            raise zipfile.BadZipFile("its records overlap")
        has_crcs = entries["data.pkl"].CRC != 0  # torch can be told to leave them out
        records, small = {}, {"data.pkl": b"", "byteorder": b"little"}
        for name, entry in entries.items():
            if entry.compress_type == zipfile.ZIP_STORED:
                file.seek(entry.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                start = file.seek(sum(lengths), io.SEEK_CUR)
                records[name] = Record(start, entry.file_size, entry.CRC if has_crcs else None)
                data = file.read(min(entry.file_size, file.size)) if name in small else b""
            else:
                data = zipped.read(entry)  # which checks its CRC
            if name in small:
                small[name] = data
    return records, small["data.pkl"], small["byteorder"]


def _protocol(pickled: bytes) -> int:
    return pickled[1] if len(pickled) > 1 and pickled.startswith(pickle.PROTO) else 1


def _ignores_values(pickled: bytes) -> bool:
    """Whether unpickling reads no tensor's values. Sparse tensors and the user's `safe_globals` may."""
    try:
        names = {name for operation, name, _ in pickletools.genops(pickled) if "GLOBAL" in operation.name}
    except ValueError:
        return False
    return all(_DEFERRABLE_GLOBALS.fullmatch(str(name)) for name in names)


def _with_one_dtype_per_storage(state: State) -> State:
    """Copy the views whose dtype differs from their storage's, which torch refuses. A restore ties them."""
    dtypes: dict[UntypedStorage, torch.dtype] = {}

    def clashes(value: Any) -> bool:
        return is_dense(value) and dtypes.setdefault(value.untyped_storage(), value.dtype) != value.dtype

    return with_metadata(((k, v.clone() if clashes(v) else v) for k, v in state.items()), metadata_of(state))


class _Skipping(io.RawIOBase):
    """A file that skips over a large record instead of reading it, and keeps that record in `skipped`."""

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


class _Sink:
    """Keeps the first failure for later. If it were raised, torch would turn it into "unexpected pos"."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self.error: BaseException | None = None

    def write(self, data: Any) -> None:
        if self.error is None:
            try:
                self._write(data)
            except (OSError, KeyboardInterrupt) as error:
                self.error = error

    def flush(self) -> None:
        """torch asks for this, but the file is flushed when it is whole."""
