"""The base class for objects that are built from a config, and can give it back.

This is imported with the package, so what needs omegaconf is imported only when it is called.
"""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from neuraltypes.configs.constructor_calls import Call, InitSignature, record
from neuraltypes.configs.values import Config

if TYPE_CHECKING:
    from omegaconf import DictConfig

type Trusted = Iterable[str | ModuleType | Callable[..., Any]]
"""Packages, modules, classes and functions, or their dotted names."""


class Serialization:
    """Gives a class `from_config_dict` and `to_config_dict`."""

    _origin: Config | Call | None = None

    __jit_ignored_attributes__: ClassVar[list[str]] = ["_origin", "_artifacts", "_unpacked", "_unclaimed"]

    __signature__ = InitSignature()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if not torch.compiler.is_dynamo_compiling():
            self.__dict__["_origin"] = record(args, kwargs)
        return self

    @classmethod
    def from_config_dict(cls, config: Mapping[str, Any] | DictConfig, trainer: object = None) -> Any:
        """Build what `config` names with `_target_`, `cls` or `target`, or else this class.

        `trainer` goes to a constructor that has a parameter of that name.
        """
        from neuraltypes.configs import building, containers

        return building.build(cls, containers.from_user(config), trainer)

    def to_config_dict(self) -> DictConfig:
        """A copy of this object's config: the one that it keeps, or else what it was built with."""
        from neuraltypes.configs import constructors, containers

        return containers.dict_config(constructors.config_of(self))
