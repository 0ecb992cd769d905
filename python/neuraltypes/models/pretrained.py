"""The description of a model that can be downloaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from neuraltypes.models.file_io import FileIO


@dataclass(frozen=True, order=True)
class PretrainedModelInfo:
    """An entry of `list_available_models`. Entries are compared, hashed and sorted by name and location.

    Args:
        pretrained_model_name: The name that `from_pretrained` takes.
        description: What the model is, for people.
        location: The archive's `http` or `https` URL, or its path.
        class_: The class that restores it, if not the one whose `from_pretrained` is called.
        aliases: Other names for it.
        sha256: The archive's digest in hexadecimal, which a download must match.

    Examples:
        >>> from neuraltypes import PretrainedModelInfo
        >>> PretrainedModelInfo("tagger_en", "A tagger", "https://example.org/en.nemo", aliases=["en"]).names
        ('tagger_en', 'en')
    """

    pretrained_model_name: str
    description: str = field(compare=False)
    location: str
    class_: type[FileIO] | None = field(default=None, compare=False)
    aliases: Sequence[str] | None = field(default=None, compare=False)
    sha256: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise ValueError(f"sha256 must be 64 hexadecimal digits, not {self.sha256!r}")

    @property
    def names(self) -> tuple[str, ...]:
        """The name, then the aliases."""
        aliases = [self.aliases] if isinstance(self.aliases, str) else self.aliases or ()
        return self.pretrained_model_name, *aliases
