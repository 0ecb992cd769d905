"""Finds the tensors and the members of a safetensors file.

A member is base64 text in the header's metadata, where other readers ignore it. The header's size is limited,
so a member that does not fit there is a tensor of bytes.
"""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import safetensors

from neuraltypes.models.errors import ArchiveError

MEMBER_PREFIX = "neuraltypes/"
CRCS = "neuraltypes.crc32"
"""The metadata key of the tensors' CRCs: eight hexadecimal digits each, in the order of their names."""
MAX_HEADER_BYTES = 100_000_000
"""The library's limit."""


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def read_header(path: Path, file: IO[bytes]) -> Header:
    try:
        with safetensors.safe_open(path, "pt", backend="pread"):
            pass  # the library has checked the header against the file, but does not tell where a tensor is
        file.seek(0)
        size = int.from_bytes(file.read(8), "little")
        fields = json.loads(file.read(size))
    except (safetensors.SafetensorError, ValueError) as error:
        raise ArchiveError(f"{path} is cut short or damaged ({error}): copy or download it again") from None
    metadata, tensors = fields.pop("__metadata__", None) or {}, {}
    for name, entry in fields.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]), 8 + size + start, end - start)
    return Header(tensors, metadata)


def embedded_members(path: Path, header: Header) -> Iterator[tuple[str, bytes]]:
    for key, text in header.metadata.items():
        if key.startswith(MEMBER_PREFIX):
            name = key.removeprefix(MEMBER_PREFIX)
            try:
                data = base64.b64decode(text)
            except ValueError:
                data = None
            if data is None or as_text(data) != text:  # the decoder ignores some bits
                raise ArchiveError(f"{path}: {name} is damaged: copy or download it again")
            yield name, data


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
