"""The base class for objects that are built from a config, and can give it back.

This is imported with the package, so what needs omegaconf is imported only when it is called.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from typing_extensions import Self

from neuraltypes.models.errors import ConfigError
from neuraltypes.models.values import Config, is_omegaconf, plain

if TYPE_CHECKING:
    from omegaconf import DictConfig

Trusted: TypeAlias = Iterable[str | ModuleType | Callable[..., Any]]
"""Packages, modules, classes and functions, or their dotted names."""

Call: TypeAlias = tuple[dict[Any, Any], dict[Any, str], bool]
"""Arguments by position or name, why some have no plain form, and whether any is read by attribute.

It is made of builtins so that it adds no class to a model's pickle.
"""


class Serialization:
    """Gives a class `from_config_dict` and `to_config_dict`."""

    _origin: Config | Call | None = None

    __jit_ignored_attributes__: ClassVar[list[str]] = ["_origin", "_artifacts", "_unpacked"]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if torch.compiler.is_dynamo_compiling():
            return self
        # Copies, so that nothing is kept alive, and what the caller changes later is not saved.
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        arguments, unfit = {}, {}
        for key, value in given.items():
            try:
                arguments[key] = plain(value)
            except ConfigError as error:
                arguments[key], unfit[key] = None, str(error)
        has_attributes = any(is_omegaconf(value) or is_dataclass(value) for value in given.values())
        self.__dict__["_origin"] = arguments, unfit, has_attributes
        return self

    @classmethod
    def from_config_dict(cls, config: "Mapping[str, Any] | DictConfig", trainer: object = None) -> Any:
        """Build what `config` names with `_target_`, `cls` or `target`, or else this class.

        `trainer` goes to a constructor that has a parameter of that name.
        """
        from neuraltypes.models import building, configs

        return building.build(cls, configs.from_user(config), trainer)

    def to_config_dict(self) -> "DictConfig":
        """A copy of this object's config: the one that it keeps, or else what it was built with."""
        from neuraltypes.models import configs, constructors

        return configs.dict_config(constructors.config_of(self))
