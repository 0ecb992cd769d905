"""Fetches a model from Hugging Face, whose client has its own cache, locks and progress bars."""

from pathlib import Path

from neuraltypes.archives.layout import CONFIG
from neuraltypes.extras import from_extra
from neuraltypes.models.errors import DownloadError, UnknownModelError

with from_extra("hub"):
    import huggingface_hub as hub
    from huggingface_hub import errors


def fetch(repository: str, *, refresh: bool) -> Path:
    """The path of the repository's `name.nemo`, or else of its snapshot."""
    try:
        return (not refresh and _cached(repository)) or _download(repository, refresh)
    except errors.GatedRepoError as error:
        raise DownloadError(f"{repository} is gated: accept its terms on Hugging Face, and log in") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UnknownModelError(
            f"Hugging Face has no model {repository!r}, or it is private and you are not logged in"
        ) from error
    except UnknownModelError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        # Being offline and being forbidden raise the same error. Its cause tells them apart.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise DownloadError(f"cannot download {repository} from Hugging Face: {cause or error}") from error


def _cached(repository: str) -> Path | None:
    """What is whole in the cache, found without asking the network."""
    if isinstance(archive := hub.try_to_load_from_cache(repository, _archive_name(repository)), str):
        return Path(archive)
    config = hub.try_to_load_from_cache(repository, CONFIG)
    return Path(config).parent if isinstance(config, str) else None


def _download(repository: str, refresh: bool) -> Path:
    try:
        return Path(hub.hf_hub_download(repository, _archive_name(repository), force_download=refresh))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        pass
    # Look first, or a repository of some other kind of model would be downloaded for nothing.
    if not hub.file_exists(repository, CONFIG):
        raise UnknownModelError(f"{repository} has neither {_archive_name(repository)} nor {CONFIG}")
    # The config comes last, so a snapshot that has it is whole.
    snapshot = hub.snapshot_download(repository, ignore_patterns=CONFIG, force_download=refresh)
    hub.hf_hub_download(repository, CONFIG, revision=Path(snapshot).name, force_download=refresh)
    return Path(snapshot)


def _archive_name(repository: str) -> str:
    return f"{repository.rpartition('/')[2]}.nemo"
