"""Reads and writes a model as a safetensors file.

The file's tensors have the names of the state dict, so other programs read them as usual. The format has no
room for the rest of a state dict. The member `INDEX` lists the keys in order and says which are tied, and the
member `WEIGHTS`, which most models do not need, is a checkpoint of the extra state and of unusual tensors.
"""

import io
import json
import os
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from neuraltypes.archives.archive import Archive
from neuraltypes.archives.background import in_background
from neuraltypes.archives.checkpoint import CheckpointReader, write_checkpoint
from neuraltypes.archives.contents import Contents, Source, checksum_of, chunks_of, size_of
from neuraltypes.archives.layout import INDEX, MANIFEST, WEIGHTS
from neuraltypes.archives.members import Member
from neuraltypes.archives.portable_state import State, metadata_of, with_metadata
from neuraltypes.archives.progress import Advance, following
from neuraltypes.archives.safetensors_header import CRCS, MEMBER_PREFIX, Header, as_text
from neuraltypes.archives.tensor_memory import is_dense, memory_of, packed, view_of
from neuraltypes.archives.weights import Record, WeightsReader
from neuraltypes.atomic_files import StrPath, replacing_by_name
from neuraltypes.models.errors import ArchiveError

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_EMBEDDED_BYTES = 2**24
"""How many bytes of members go into the header. Hugging Face's hub shows headers of up to 25 MB."""
_CRC_DIGITS = 8


class SafetensorsReader(WeightsReader):
    def __init__(self, archive: Archive, whole: Member, header: Header) -> None:
        super().__init__(archive.source, "a tensor", whole)
        self._archive, self._header = archive, header
        self.omits_ties = archive.manifest is None

    def outline(self) -> State:
        tensors: dict[str, Any] = {}
        for name, record in self._records().items():
            stored = self._header.tensors[name]
            tensors[name] = torch.empty(stored.shape, dtype=_DTYPES[stored.dtype], device="cpu")
            self.unread[tensors[name].untyped_storage()] = record
        if self._archive.manifest is None:
            return tensors
        rest: State = {}
        if WEIGHTS in self._archive.members:
            self._archive.verify(WEIGHTS)
            reader = CheckpointReader(self.source, WEIGHTS, self._archive.members[WEIGHTS])
            rest = reader.outline()
            for storage in list(reader.unread):
                reader.fill(storage)
        try:
            index, values = json.loads(self._archive.read(INDEX)), tensors | rest
            items = [(key, values[stored]) for key, stored in index["keys"].items()]
            return with_metadata(items, metadata_of(rest) or index["metadata"])
        except ArchiveError:
            raise
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise self._damage(f"the names differ from those in {INDEX}") from None

    def verify(self) -> None:
        self._records()
        self.check()

    def _records(self) -> dict[str, Record]:
        names = sorted(name for name in self._header.tensors if not name.startswith(MEMBER_PREFIX))
        crcs, records = self._header.metadata.get(CRCS), {}
        is_ours = crcs is not None or self._archive.manifest is not None
        if is_ours and not re.fullmatch(f"[0-9a-f]{{{_CRC_DIGITS * len(names)}}}", crcs or ""):
            raise self._damage("its checksum is missing")
        if is_ours:
            self._archive.member(MANIFEST)
        for position, name in enumerate(names):
            stored = self._header.tensors[name]
            if stored.dtype not in _DTYPES:
                raise ArchiveError(
                    f"{self.source}: {name} has the dtype {stored.dtype}, which cannot be read"
                )
            crc = int(crcs[position * _CRC_DIGITS :][:_CRC_DIGITS], 16) if crcs else None
            records[name] = Record(
                stored.start, stored.size, crc, _seed(name, _DTYPES[stored.dtype], stored.shape)
            )
        self._unchecked = set(records.values())
        return records


def write_safetensors(path: StrPath, contents: Contents, advance: Advance) -> None:
    tensors, added = _split(contents.state)
    metadata = {"format": "pt", CRCS: "-" * _CRC_DIGITS * len(tensors)}
    manifest = contents.sealed({name: checksum_of(data) for name, data in added.items()})
    members: dict[str, Source] = {MANIFEST: manifest, **added, **contents.members}
    blobs, room = {}, _EMBEDDED_BYTES
    for name, source in members.items():
        if size_of(source) <= max(room, 0) or name == MANIFEST:
            room -= size_of(source)
            metadata[MEMBER_PREFIX + name] = as_text(b"".join(chunks_of(source)))
        else:
            blobs[MEMBER_PREFIX + name] = _as_tensor(source)
    with replacing_by_name(path) as new:
        crcs = in_background(partial(_crcs, tensors))
        with following(new.parent, advance):
            _serialize(tensors | blobs, metadata, new)
        with new.open("r+b") as file:  # the CRCs were computed meanwhile, and replace their placeholder
            header = file.read(int.from_bytes(file.read(8), "little"))
            before = f'"{CRCS}":"'.encode()
            file.seek(8 + header.index(before) + len(before))
            file.write(crcs.result().encode())


def _split(state: State) -> tuple[dict[str, Tensor], dict[str, bytes]]:
    """The tensors that the format can hold, each once, and the members that hold the rest."""
    tensors, rest, keys = {}, {}, {}
    first_keys: dict[object, str] = {}
    for key, value in state.items():
        is_reserved = key == "__metadata__" or key.startswith(MEMBER_PREFIX)
        if is_dense(value) and value.dtype in _DTYPES.values() and not is_reserved:
            keys[key] = first_keys.setdefault(view_of(value), key) if value.numel() else key
            if keys[key] == key:
                tensors[key] = packed(value)
        else:
            keys[key], rest[key] = key, value
    metadata, members = metadata_of(state), {}
    is_json = _survives_json(metadata)
    if rest or not is_json:
        file = io.BytesIO()
        write_checkpoint(with_metadata(rest.items(), None if is_json else metadata), file.write)
        members[WEIGHTS] = file.getvalue()
    index = json.dumps({"keys": keys, "metadata": metadata if is_json else None}).encode()
    return tensors, {INDEX: index, **members}


def _as_tensor(source: Source) -> Tensor:
    data = bytearray()
    for chunk in chunks_of(source):
        data += chunk
    return torch.frombuffer(data, dtype=torch.uint8)


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except TypeError, ValueError:
        return False


def _serialize(tensors: Mapping[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    """The library's `save_file` does the same, but needs NumPy, and refuses views of one storage."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr() or 1,  # an empty tensor has no address, and Rust forbids null
            data_len=tensor.nbytes,
        )
        for name, tensor in tensors.items()
    }
    try:
        safetensors.serialize_file(specs, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise ArchiveError(f"safetensors cannot write this model: {error}") from error


def _crcs(tensors: Mapping[str, Tensor]) -> str:
    crcs = (zlib.crc32(memory_of(t), _seed(name, t.dtype, t.shape)) for name, t in sorted(tensors.items()))
    return "".join(f"{crc:0{_CRC_DIGITS}x}" for crc in crcs)


def _seed(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """A tensor's CRC starts from that of its entry in the header, and so covers the entry too."""
    return zlib.crc32(f"{name} {dtype} {list(shape)}".encode())
