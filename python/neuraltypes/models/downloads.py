"""Fetches a listed model into the cache."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from neuraltypes.archives.formats import verify_archive
from neuraltypes.atomic_files import replacing
from neuraltypes.extras import from_extra
from neuraltypes.models.errors import ArchiveError, DownloadError
from neuraltypes.models.pretrained import PretrainedModelInfo

with from_extra("hub"):
    import filelock
    import pooch
    import requests

_TIMEOUT_SECONDS = 30
"""How long a server may stay silent."""


def fetch(info: PretrainedModelInfo, *, refresh: bool) -> Path:
    """The path of the model's archive. Only one that is whole and has passed its checks is ever cached."""
    if urlsplit(info.location).scheme not in ("http", "https"):
        path = Path(info.location).expanduser()
        _check_digest(path, info)
        return path
    path = _place_in_cache(info)
    before = _version(path)
    if before is None or refresh:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if _version(path) == before:  # or else another process has just fetched it
                _download(info, path)
    return path


def _place_in_cache(info: PretrainedModelInfo) -> Path:
    root = os.environ.get("NEURALTYPES_CACHE") or pooch.os_cache("neuraltypes")
    source = hashlib.sha256(f"{info.location} {(info.sha256 or '').lower()}".encode()).hexdigest()[:32]
    name = re.sub(r"[^\w-]", "_", Path(urlsplit(info.location).path).stem)[:48] or "model"
    return Path(root, source, f"{name}.nemo").expanduser()


def _version(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _download(info: PretrainedModelInfo, path: Path) -> None:
    failure = f"cannot download {info.pretrained_model_name} from {info.location}"
    with replacing(path) as file:
        try:
            download = pooch.HTTPDownloader(progressbar=True, chunk_size=2**20, timeout=_TIMEOUT_SECONDS)
            download(info.location, file, None)
            file.flush()
            _check_digest(Path(file.name), info)
            # A reply without a length can break off unnoticed, and a login page comes with status 200.
            verify_archive(file.name)
        except requests.RequestException as error:
            raise DownloadError(f"{failure}: {error}") from error
        except ArchiveError as error:
            raise DownloadError(f"{failure}: {str(error).replace(file.name, 'the reply')}") from None


def _check_digest(path: Path, info: PretrainedModelInfo) -> None:
    if info.sha256 is not None and (digest := pooch.file_hash(str(path))) != info.sha256.lower():
        raise DownloadError(f"{info.location} has the sha256 {digest}, not the listed {info.sha256}")
