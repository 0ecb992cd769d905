"""The base class for objects that are built from a config, and can give it back.

This is imported with the package, so what needs omegaconf is imported only when it is called.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsIndex

import torch

from neuraltypes.configs import origins
from neuraltypes.configs.constructors import Configurable, unsaved_names
from neuraltypes.configs.notes import is_record
from neuraltypes.configs.values import is_omegaconf
from neuraltypes.signatures import signature_of

if TYPE_CHECKING:
    from omegaconf import DictConfig


class _InitSignature:
    """Makes `inspect.signature(cls)` show `__init__`, and not the `__new__` that records the arguments."""

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        if instance is not None:
            return None
        signature = signature_of(owner.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Serialization(Configurable):
    """Gives a class `from_config_dict` and `to_config_dict`.

    Every instance keeps a copy of its constructor's arguments, so that it can be built again.

    Attributes:
        unsaved_arguments: Names of arguments, such as a token, to keep out of configs, archives and pickles.

    Examples:
        >>> from neuraltypes import Serialization
        >>> class Client(Serialization):
        ...     unsaved_arguments = ("token",)
        ...
        ...     def __init__(self, retries, token=None): ...
        >>> sorted(Client(3, token="secret").to_config_dict())
        ['_target_', 'retries']
    """

    __jit_ignored_attributes__: ClassVar[list[str]] = [
        "_origin",
        "_cfg_edits",
        "_artifacts",
        "_unpacked",
        "_unclaimed",
    ]

    __signature__ = _InitSignature()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if torch.compiler.is_dynamo_compiling():
            return super().__new__(cls)
        new = super().__new__
        self = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
        _record(self, cls, args, kwargs)
        return self

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A `__new__` that comes before ours, such as Hugging Face's mixin's, need not pass the arguments on.
        if cls.__new__ is not Serialization.__new__ and not hasattr(cls.__new__, "records_arguments"):
            cls.__new__ = _recording_new(cls)  # type: ignore[method-assign]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if len(reduced) > 2 and type(reduced[2]) is dict and (names := unsaved_names(type(self))):
            return (*reduced[:2], _State(reduced[2], names), *reduced[3:])
        return reduced

    @classmethod
    def from_config_dict(cls, config: "Mapping[str, Any] | DictConfig", trainer: object = None) -> Any:
        """Build what a config describes.

        Args:
            config: A dict, a `DictConfig` or a dataclass. It is trusted as your own code is.
            trainer: Passed to a constructor that has a parameter of this name.

        Returns:
            What the config names with `_target_`, `cls` or `target`, or else an instance of this class.

        Examples:
            >>> from neuraltypes import Serialization
            >>> Serialization.from_config_dict({"_target_": "torch.nn.Dropout", "p": 0.2})
            Dropout(p=0.2, inplace=False)
        """
        from neuraltypes.configs import building, containers

        return building.build(cls, containers.from_user(config), trainer)

    def to_config_dict(self) -> "DictConfig":
        """Get the config from which `from_config_dict` builds this object again.

        Returns:
            A copy of the config that the object keeps, or else of the arguments that built it.

        Examples:
            >>> from neuraltypes import Serialization
            >>> class Filter(Serialization):
            ...     def __init__(self, taps): ...
            >>> Filter(9).to_config_dict().taps
            9
        """
        from neuraltypes.configs import containers, stored_configs

        return containers.dict_config(stored_configs.config_for_user(self))

    def _flat_config(self) -> origins.Origin:
        from neuraltypes.configs import stored_configs

        return stored_configs.flat_config(self)


def _record(instance: object, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling() or not isinstance(instance, cls):
        return
    attributes = instance.__dict__
    attributes["_origin"] = origin = origins.of_call(cls, args, kwargs)
    name = "cfg" if "cfg" in origin[0] else "config"
    if isinstance(origin[0].get(name), dict):
        from neuraltypes.configs import kept_configs

        kept_configs.watch_constructor(instance, origin, name)
    if "_hub_mixin_config" in attributes:  # Hugging Face publishes this, with the keys of `config` at its top
        for place in origins.unsaved_places({name.removeprefix("config.") for name in unsaved_names(cls)}):
            attributes["_hub_mixin_config"] = _blanked(attributes["_hub_mixin_config"], place)


def _recording_new(owner: Any) -> Any:
    own: Callable[..., Any] | None = owner.__new__ if "__new__" in vars(owner) else None

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        instance = (own or super(owner, cls).__new__)(cls, *args, **kwargs)
        _record(instance, cls, args, kwargs)
        return instance

    new.records_arguments = True  # type: ignore[attr-defined]
    return staticmethod(new)


class _State(dict[str, Any]):
    """An object's attributes. A copy has them all, and a pickle has None for each unsaved argument."""

    def __init__(self, attributes: dict[str, Any], unsaved: set[str]) -> None:
        super().__init__(attributes)
        self._unsaved = unsaved

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = dict(self)
        for first, *rest in origins.unsaved_places(self._unsaved):
            for name in first, f"_{first}":
                attributes = _blanked(attributes, [name, *rest])
        return dict, (), None, None, iter(attributes.items())


def _blanked(holder: Any, place: list[str]) -> Any:
    """A copy of a mapping or a record with None at a place, if it has a value there."""
    key, *rest = place
    if is_omegaconf(holder) and key in holder:
        from neuraltypes.configs import containers

        # A copy of it would still refer to the config around it.
        return containers.container(_blanked(containers.resolved(holder), place), containers.flags_of(holder))
    if isinstance(holder, dict) and key in holder:
        holder = copy.copy(holder)
        holder[key] = _blanked(holder[key], rest) if rest else None
    elif is_record(type(holder)) and hasattr(holder, key):
        holder = copy.copy(holder)
        object.__setattr__(holder, key, _blanked(getattr(holder, key), rest) if rest else None)
    return holder
