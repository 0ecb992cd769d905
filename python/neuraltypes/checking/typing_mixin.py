"""The base class for objects that declare their ports in dicts."""

from typing import Any, ClassVar


class Typing:
    """Gives the `@typecheck` methods of a class the types in `input_types` and `output_types`.

    Each may be a property, a class attribute or an instance attribute, and maps port names to a
    `NeuralType`, or to `[NeuralType]` for a list of tensors. `None` leaves that side unchecked.

    Examples:
        >>> import torch
        >>> from neuraltypes import AudioSignal, NeuralType, Typing, typecheck
        >>> class Microphone(Typing):
        ...     rate = 16000
        ...
        ...     @property
        ...     def output_types(self):
        ...         return {"audio": NeuralType(("B", "T"), AudioSignal(self.rate))}
        ...
        ...     @typecheck()
        ...     def record(self):
        ...         return torch.zeros(1, self.rate)
        >>> print(Microphone().record().neural_type)
        (B, T) AudioSignal(freq=16000)
    """

    input_types: Any = None
    output_types: Any = None

    __jit_unused_properties__: ClassVar[list[str]] = ["input_types", "output_types"]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # TorchScript compiles each property that is not on this list, and sees only one base's list.
        super().__init_subclass__(**kwargs)
        listed = (vars(base).get("__jit_unused_properties__", ()) for base in cls.__mro__)
        cls.__jit_unused_properties__ = sorted(set().union(*listed))
