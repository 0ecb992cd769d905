"""The exceptions for a config, an archive or a download that cannot be used."""


class ModelError(ValueError):
    """The base of the others. A constructor's own exception, or a missing file's, is never wrapped in it."""


class ConfigError(ModelError):
    """A config cannot be read, or does not say how to build something."""


class ArchiveError(ModelError):
    """An archive is damaged, is past a limit, or cannot be written."""


class UntrustedError(ArchiveError):
    """An archive asks for code or files that the caller has not allowed."""

    name: str | None = None
    """The entry of `trusted` that would allow it, if one would."""


class WeightsMismatchError(ArchiveError, RuntimeError):
    """An archive's weights have other names or shapes than the model's."""


class DownloadError(ModelError):
    """A pretrained model could not be fetched."""


class UnknownModelError(ModelError, FileNotFoundError):
    """No pretrained model has this name."""
