"""The one way in and out of the file formats: `write_archive` and `open_weights`."""

import re
from pathlib import Path

from torch import Tensor

from neuraltypes.archives.archive import Archive, open_archive
from neuraltypes.archives.checkpoint import CheckpointReader
from neuraltypes.archives.contents import Contents, size_of
from neuraltypes.archives.nemo_file import write_nemo
from neuraltypes.archives.progress import showing_progress
from neuraltypes.archives.safetensors_file import SafetensorsReader, write_safetensors
from neuraltypes.archives.tensor_memory import is_dense, view_of
from neuraltypes.archives.weights import WeightsReader
from neuraltypes.atomic_files import StrPath
from neuraltypes.models.errors import ArchiveError

_SHARDS = re.compile(r"(mp_rank_\d+|tp_rank_\d+_pp_rank_\d+|model_weights)/")


def write_archive(path: StrPath, contents: Contents) -> None:
    """Replace `path` all at once: with a safetensors file if that is its suffix, and otherwise with a tar."""
    write = write_safetensors if Path(path).suffix.lower() == ".safetensors" else write_nemo
    tensors: dict[object, Tensor] = {view_of(t): t for t in contents.state.values() if is_dense(t)}
    size = sum(tensor.nbytes for tensor in tensors.values()) + sum(map(size_of, contents.members.values()))
    with showing_progress("Saving", size) as advance:
        write(path, contents, advance)


def open_weights(archive: Archive) -> WeightsReader:
    if archive.safetensors is not None:
        return SafetensorsReader(archive, *archive.safetensors)
    name = archive.weights_name
    if name not in archive.members and any(map(_SHARDS.match, archive.members)):
        raise ArchiveError(
            f"{archive.source} is model-parallel: its weights are split between ranks. "
            f"Merge them into one {name} with the framework that wrote it"
        )
    return CheckpointReader(archive.source, name, archive.member(name), archive.checksums.get(name))


def verify_archive(path: StrPath) -> None:
    """Check every checksum, without unpickling or building anything."""
    with open_archive(path) as archive:
        archive.verify(archive.config_name)
        archive.verify_files()
        open_weights(archive).verify()
