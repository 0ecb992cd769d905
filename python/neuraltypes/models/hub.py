"""Fetches a model from Hugging Face, whose client has its own cache, locks and progress bars.

Other programs share that cache. They fetch single files, and they move `refs/main` before they download, so
neither shows that a model is whole. We keep a ref of our own, to the last commit that we have checked.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from neuraltypes.archives.archive import open_archive
from neuraltypes.archives.formats import verify_archive
from neuraltypes.archives.layout import CONFIG, MANIFEST, WEIGHTS
from neuraltypes.archives.safetensors_header import MEMBER_PREFIX
from neuraltypes.atomic_files import replacing
from neuraltypes.extras import from_extra
from neuraltypes.models.errors import ArchiveError, DownloadError, UnknownModelError

with from_extra("hub"):
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
    from huggingface_hub.file_download import repo_folder_name

_REF = "neuraltypes"


def fetch(repository: str, *, refresh: bool) -> Path:
    """The path of the repository's archive, or of its snapshot if it is an unpacked one."""
    try:
        if not refresh and (cached := _cached(repository)):
            return cached
        # List the files first. A mirror may not tell a missing file from a failure, and a repository of
        # some other kind of model should not be downloaded.
        try:
            info = hub.model_info(repository, revision="main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception:
            if refresh or not (fetched := _fetched_by_another(repository)):
                raise
            return fetched
        return _checked(repository, _download(repository, info, refresh))
    except errors.GatedRepoError as error:
        raise DownloadError(f"{repository} is gated: accept its terms on Hugging Face, and log in") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UnknownModelError(
            f"Hugging Face has no model {repository!r}, or it is private and you are not logged in"
        ) from error
    except UnknownModelError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        # The client raises these whether it is offline or is refused. Their cause says which.
        cause = error.__cause__ if type(error) in (errors.LocalEntryNotFoundError, ValueError) else None
        raise DownloadError(f"cannot download {repository} from Hugging Face: {cause or error}") from error


def _cached(repository: str) -> Path | None:
    """What is known to be whole in the cache, found without asking the network."""
    with suppress(FileNotFoundError):
        commit = (_folder(repository) / "refs" / _REF).read_text()
        if found := _in_snapshot(repository, _folder(repository) / "snapshots" / commit):
            return found
    # One file is whole by itself, and no other file of the repository would be preferred to this one.
    if isinstance(archive := hub.try_to_load_from_cache(repository, f"{_name(repository)}.nemo"), str):
        with suppress(ArchiveError):
            return _checked(repository, Path(archive))
    return None


def _fetched_by_another(repository: str) -> Path | None:
    """Without a network: the model in a snapshot that another program has downloaded, if it is whole."""
    try:
        found = _in_snapshot(repository, Path(hub.snapshot_download(repository, local_files_only=True)))
        if found is None:
            return None
        with open_archive(found) as archive:
            if archive.has_config:
                verify_archive(found)
                return found
    except OSError, ArchiveError:
        return None
    raise UnknownModelError(f"{repository} cannot be reached, and its cached {found.name} has no config")


def _download(repository: str, info: hub.ModelInfo, refresh: bool) -> Path:
    name = _chosen(repository, [file.rfilename for file in info.siblings or ()])
    if name == CONFIG:
        return Path(hub.snapshot_download(repository, revision=info.sha, force_download=refresh))
    if name is None or (name.endswith(".safetensors") and not _has_manifest(repository, name, info.sha)):
        raise UnknownModelError(
            f"{repository} has no .nemo archive, no {CONFIG}, and no safetensors file that save_to wrote"
        )
    return Path(hub.hf_hub_download(repository, name, revision=info.sha, force_download=refresh))


def _chosen(repository: str, files: Collection[str]) -> str | None:
    """The file that holds the model, or `CONFIG` if the whole repository does."""
    for suffix in ".nemo", ".safetensors":
        archives = sorted(name for name in files if name.endswith(suffix))
        if (own := _name(repository) + suffix) in archives:
            return own
        if CONFIG in files and WEIGHTS in files:
            return CONFIG
        if len(archives) == 1:
            return archives[0]
        if archives and suffix == ".nemo":
            raise UnknownModelError(
                f"{repository} has several archives: {', '.join(archives)}. "
                "Fetch one with huggingface_hub.hf_hub_download, and give its path to restore_from"
            )
    return None


def _has_manifest(repository: str, name: str, commit: str | None) -> bool:
    """Whether `save_to` wrote a safetensors file. Only its header is fetched."""
    try:
        header = hub.parse_safetensors_file_metadata(repository, name, revision=commit)
    except errors.SafetensorsParsingError:
        return False
    return MEMBER_PREFIX + MANIFEST in header.metadata


def _in_snapshot(repository: str, snapshot: Path) -> Path | None:
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
    if (name := _chosen(repository, files)) is None:
        return None
    return snapshot if name == CONFIG else snapshot / name


def _checked(repository: str, path: Path) -> Path:
    """Check a download, and point our ref at it."""
    verify_archive(path)
    snapshots = (_folder(repository) / "snapshots").resolve()
    commit = next(part.name for part in (path, *path.parents) if part.parent.resolve() == snapshots)
    # The cache may be read-only.
    with suppress(OSError), replacing(_folder(repository) / "refs" / _REF) as file:
        file.write(commit.encode())
    return path


def _folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))


def _name(repository: str) -> str:
    return repository.rpartition("/")[2]
