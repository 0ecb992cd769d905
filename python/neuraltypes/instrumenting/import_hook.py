"""`install_import_hook`: checks whole packages as they are imported."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, Self

from neuraltypes.checking import switches
from neuraltypes.instrumenting.rewriting import Options, compile_checked
from neuraltypes.types.exceptions import NeuralTypeWarning


def install_import_hook(
    packages: str | Iterable[str], *, plain: bool = False, variables: bool = False
) -> ImportHook:
    """Check the annotations in every module of these packages that is imported from now on.

    It is as if each function, method, property and record had `@typecheck`. Those that declare nothing, or
    are already checked, are left as they are.

    Args:
        packages: The names of packages or modules, in a list or separated by commas.
        plain: Also check the annotations that declare no array, such as `n: int`.
        variables: Also check annotated local variables, as `check` would.

    Returns:
        The hook. It stays until its `uninstall()` is called, or its `with` block ends. The modules that
        were imported meanwhile stay checked.

    Raises:
        ValueError: If a name cannot be that of a module.

    Examples:
        >>> import pathlib, sys, torch
        >>> from neuraltypes import install_import_hook
        >>> _ = pathlib.Path("pooling.py").write_text('''
        ... from jaxtyping import Float
        ... from torch import Tensor
        ... def pool(x: Float[Tensor, "b t"]): return x.mean(1)
        ... ''')
        >>> sys.path.insert(0, str(pathlib.Path.cwd()))
        >>> with install_import_hook("pooling"):
        ...     import pooling
        >>> pooling.pool(torch.zeros(3))
        Traceback (most recent call last):
        neuraltypes.types.exceptions.NeuralTypeError: pool: input 'x' has 1 axis, not 2
          expected  (b, t), Float
          got       float32[3]
    """
    hook = ImportHook(_names(packages), Options(bool(plain), bool(variables)))
    if switches.DISABLED_FOR_GOOD:
        return hook
    if late := [name for name in hook.packages if _was_imported_unchecked(name)]:
        warning = f"already imported, so not checked: {', '.join(late)}. Install the hook first."
        warnings.warn(warning, NeuralTypeWarning, stacklevel=2)
    sys.meta_path.insert(0, hook)
    return hook


def _names(packages: str | Iterable[str]) -> tuple[str, ...]:
    names: list[str] = []
    for item in [packages] if isinstance(packages, str) else packages:
        if not isinstance(item, str):
            raise TypeError(f"packages are given by name, not as {item!r}")
        names += filter(None, map(str.strip, item.split(",")))
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not the name of a package or module")
        if name.partition(".")[0] == "neuraltypes":
            raise ValueError(f"name only the packages to be checked, not the checker {name!r}")
    return tuple(names)


def _was_imported_unchecked(name: str) -> bool:
    """A package that installs the hook in its own `__init__.py` is not finished yet, and does not count."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and _is_plain_source(spec.loader) and not getattr(spec, "_initializing", False)


def _is_plain_source(loader: object) -> bool:
    """Tell whether a loader compiles a source file as it is, unlike pytest's or another checker's."""
    return getattr(type(loader), "source_to_code", None) is SourceFileLoader.source_to_code


class ImportHook:
    """An entry of `sys.meta_path`. It lets the later ones find a module, and replaces the loader."""

    def __init__(self, packages: tuple[str, ...], options: Options) -> None:
        self.packages, self.options = packages, options

    def uninstall(self) -> None:
        """Stop checking the modules that are imported from now on."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.origin and (_is_plain_source(spec.loader) or isinstance(spec.loader, _Loader)):
                    spec.loader = _Loader(name, spec.origin, self.options)
                return spec
        return None


class _Loader(SourceFileLoader):
    """Compiles a module with checks, and caches that bytecode beside the unchecked one."""

    def __init__(self, name: str, path: str, options: Options) -> None:
        super().__init__(name, path)
        self.options = options

    def source_to_code(self, data: Any, path: Any, *args: Any, **kwargs: Any) -> CodeType:  # type: ignore[override]
        return compile_checked(data, path, self.options)

    def get_data(self, path: str) -> bytes:
        return super().get_data(self._redirected(path))

    def set_data(self, path: str, data: Any, **kwargs: Any) -> None:
        super().set_data(self._redirected(path), data, **kwargs)

    def _redirected(self, path: str) -> str:
        """Return the path of the checked bytecode in place of a `.pyc` file's, and any other as it is."""
        stem, found, rest = str(path).rpartition(".pyc")
        return f"{stem}.{self.options.cache_tag}.pyc" if found and not rest else path
