"""The exceptions that the checker raises."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal


class NeuralTypeError(TypeError):
    """A value breaks its declaration, or a declaration makes no sense.

    Attributes that do not apply to an error are `None`.
    """

    function: str | None = None
    """The checked function, such as `"Decoder.forward"`."""
    side: Literal["input", "output", "local"] | None = None
    """`"local"` is a value that the body of the function checked."""
    port: str | None = None
    """The name of the argument or output, such as `"features"`."""
    path: str | None = None
    """Where the value is inside the port, such as `"features[2]"`."""
    problem: str | None = None
    """What is wrong, such as `"has 2 axes, not 3"`."""
    expected: str | None = None
    """The declared type, as text."""
    got: str | None = None
    """The value's tag, dtype and shape, as text."""
    sizes: Mapping[str, Any] = MappingProxyType({})
    """The named sizes that the call had bound."""
    hint: str | None = None
    """The usual fix, such as `"x.transpose(1, 2)"`."""


class NeuralPortNameMismatchError(NeuralTypeError):
    """No port has this name."""

    def __init__(self, input_port_name: str) -> None:
        super().__init__(input_port_name)
        self.port = input_port_name
        self.message = f"there is no input port named {input_port_name!r}"

    def __str__(self) -> str:
        return self.message


class NeuralPortNmTensorMismatchError(NeuralTypeError):
    """A type does not fit a port. `NeuralType.compare_and_raise_error` raises it."""

    def __init__(
        self, class_name: str, port_name: str, first_type: str, second_type: str, type_comatibility: object
    ) -> None:
        super().__init__(class_name, port_name, first_type, second_type, type_comatibility)
        self.function, self.port, self.expected, self.got = class_name, port_name, first_type, second_type
        self.message = (
            f"{class_name}: port {port_name!r} takes {first_type}, not {second_type} ({type_comatibility})"
        )

    def __str__(self) -> str:
        return self.message


class NeuralTypeWarning(UserWarning):
    """Something that is probably a bug but may be meant, or a declaration that cannot be checked."""
