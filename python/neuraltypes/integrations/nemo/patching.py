"""Puts this package's decorator and types in the place of NeMo's, while NeMo is being imported.

Each hook runs as soon as the module that defines a name has run, which is before any other can import it.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from neuraltypes.checking import switches
from neuraltypes.checking.decorator import typecheck
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.types import axes, comparison, elements, exceptions, neural_type


def _replace_classes(theirs: ModuleType, *ours: ModuleType) -> None:
    """Replace each class that `theirs` defines with its namesake, or else add our bases to its own."""
    namesakes = {name: value for module in ours for name, value in vars(module).items()}
    defined = [
        cls for cls in vars(theirs).values() if isinstance(cls, type) and cls.__module__ == theirs.__name__
    ]
    replacements = {cls: namesakes[cls.__name__] for cls in defined if cls.__name__ in namesakes}
    for cls in defined:
        if cls in replacements:
            setattr(theirs, cls.__name__, replacements[cls])
        elif not replacements.keys().isdisjoint(cls.__bases__):  # Such as an element type of a later NeMo.
            cls.__bases__ += tuple(replacements[base] for base in cls.__bases__ if base in replacements)


def _replace_decorator(common: ModuleType) -> None:
    # `Model`, in the same module, already derives from NeMo's `Typing`, so ours goes underneath that.
    common.Typing.__bases__ += (Typing,)
    # TorchScript compiles every property that is not listed, and these of `Exportable` handle types.
    common.Typing.__jit_unused_properties__ = [
        f"{side}_{part}" for side in ("input", "output") for part in ("types", "types_for_export", "names")
    ]
    vars(common).update(
        typecheck=typecheck,
        is_typecheck_enabled=switches.is_typecheck_enabled,
        is_semantic_typecheck_enabled=lambda: switches.semantic_checks.on,
    )


_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "nemo.core.neural_types.axes": lambda module: _replace_classes(module, axes),
    "nemo.core.neural_types.comparison": lambda module: _replace_classes(module, comparison),
    "nemo.core.neural_types.elements": lambda module: _replace_classes(module, elements),
    "nemo.core.neural_types.neural_type": lambda module: _replace_classes(module, neural_type, exceptions),
    "nemo.core.classes.common": _replace_decorator,
}


@functools.cache  # It remembers a call that worked, and not one that raised.
def patch_nemo() -> None:
    """Make NeMo's collections, and all code that imports NeMo's `typecheck` and types, run on ours.

    Call it before NeMo is imported, or it raises `RuntimeError`. A second call does nothing.

    Examples:
        >>> import neuraltypes
        >>> neuraltypes.patch_nemo()  # doctest: +SKIP
        >>> from nemo.core.neural_types import NeuralType  # doctest: +SKIP
        >>> NeuralType is neuraltypes.NeuralType  # doctest: +SKIP
        True
    """
    if not sys.modules.keys().isdisjoint(_HOOKS):
        raise RuntimeError(
            "patch_nemo() comes too late: nemo.core is imported, so its classes have NeMo's own decorator. "
            "Call it at the top of the program, before anything imports NeMo."
        )
    for name, hook in _HOOKS.items():
        register_post_import_hook(hook, name)
