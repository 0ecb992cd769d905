"""The one way in which the package reads a signature."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but a name that is not defined yet becomes a `ForwardRef`, not an error."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
