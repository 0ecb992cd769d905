"""Says how to install an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal


@contextmanager
def from_extra(extra: Literal["graph", "hub", "lightning", "onnx", "transformers"]) -> Iterator[None]:
    """Put this around the imports of what an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}, which is not installed: pip install "neuraltypes[{extra}]"',
            name=error.name,
        ) from None
