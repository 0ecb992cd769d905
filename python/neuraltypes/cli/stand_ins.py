"""Lets a class's declarations be read without an instance, which could need a config or a download."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from neuraltypes.checking.plan import ABSENT
from neuraltypes.types.exceptions import NeuralTypeError

_GUESS = "guessed_value"


class StandIn:
    """Passes for an instance of `cls`. Whatever only a real one would have is guessed to be `setting`."""

    def __init__(self, cls: type, setting: int) -> None:
        self.__cls, self.__setting = cls, setting
        self.guessed: list[str] = []
        """The attributes that were made up."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__cls

    def __getattr__(self, name: str) -> Any:
        found = inspect.getattr_static(self.__cls, name, ABSENT)
        if hasattr(type(found), "__get__"):
            return found.__get__(self, self.__cls)
        if name in ("input_types", "output_types"):
            return found
        # A value on the class counts as a guess too, since an instance may override it.
        self.guessed.append(name)
        return _Guess(self.__setting) if found is ABSENT else found

    def may_have_caused(self, error: Exception) -> bool:
        """Tell whether a real instance might not raise `error`."""
        if not self.guessed or isinstance(error, NameError):
            return False
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # Our own errors about an axis or a shape name the bad value, so they show whether it was a guess.
        is_ours = frame.f_globals["__name__"].startswith(("neuraltypes.types.", "neuraltypes.checking."))
        shows_guess = _GUESS in str(error) or _Guess.__name__ in str(error)
        return shows_guess or not (is_ours and isinstance(error, ValueError | NeuralTypeError))


class _Guess(int):
    """Stands for a flag, size or rate. Its attributes, items and results are the same guess."""

    def __getattr__(self, name: str) -> _Guess:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __repr__(self) -> str:
        return _GUESS

    def __call__(self, *args: Any, **kwargs: Any) -> _Guess:
        return self

    def __getitem__(self, key: Any) -> _Guess:
        return self

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("not a collection")  # Or `__getitem__` would make it an endless one.
