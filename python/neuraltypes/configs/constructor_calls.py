"""Records a constructor's arguments. Every `NeuralModule` goes through this, whether or not it is saved."""

import inspect
from dataclasses import is_dataclass
from typing import Any

from neuraltypes.configs.limits import MAX_CONFIG_VALUES
from neuraltypes.configs.values import plain
from neuraltypes.signatures import signature_of

type Call = tuple[dict[Any, Any], dict[Any, str], bool]
"""Arguments by position or name, why some have no plain form, and whether any is read by attribute.

It is made of builtins so that it adds no class to a model's pickle.
"""


def record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Copies, so that no object is kept alive, and what is changed later is not saved. It never raises."""
    arguments, unfit, has_attributes = {}, {}, False
    for key, value in (*enumerate(args), *kwargs.items()):
        try:
            arguments[key] = copy = plain(value)
        except Exception as error:  # noqa: BLE001  (whatever it is, it matters only to a save)
            arguments[key], unfit[key] = None, str(error)
            continue
        if isinstance(copy, dict | list):
            has_attributes |= is_dataclass(value) or hasattr(type(value), "__getattr__")
            if _count(copy) > MAX_CONFIG_VALUES:
                arguments[key], unfit[key] = None, f"a config may hold at most {MAX_CONFIG_VALUES:,} values"
    return arguments, unfit, has_attributes


def _count(container: Any) -> int:
    items = container.values() if isinstance(container, dict) else container
    if {dict, list}.isdisjoint(map(type, items)):
        return len(items)
    return sum(_count(item) if isinstance(item, dict | list) else 1 for item in items)


class InitSignature:
    """A `__signature__` that is that of an inherited `__init__`, which an inherited `__new__` would hide."""

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        if instance is not None or not vars(owner).keys().isdisjoint(["__init__", "__new__"]):
            return None  # `inspect` gets these right by itself
        signature = signature_of(owner.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])
