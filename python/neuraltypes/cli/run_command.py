"""`neuraltypes run`: runs a script as `python` would, inside `watch`."""

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NamedTuple

import neuraltypes
from neuraltypes.cli.outcomes import UsageError, one_line
from neuraltypes.watching import WatchReport
from neuraltypes.watching.block import watching
from neuraltypes.watching.ignoring import Ignored
from neuraltypes.watching.watcher import EnoughSteps

_INTERRUPTED = 130

_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
"""What `python -m` calls. The public functions drop the module before its threads and exit handlers run."""


class Program(NamedTuple):
    target: str
    is_module: bool
    arguments: Sequence[str]


class Ending(NamedTuple):
    report: WatchReport
    status: int
    """The script's own exit status."""
    error: str | None = None


def run(
    program: Program, steps: int | None, packages: Sequence[str], ignore: Sequence[str], compiled: bool
) -> Ending:
    """Run `program` to its end, or for `steps` optimizer steps. It stays the `__main__` module."""
    _become_main(program)
    with ExitStack() as stack:
        if packages:
            stack.enter_context(neuraltypes.install_import_hook(packages))
        start = _load(program)
        block = watching(Ignored(ignore), compiled, steps)
        try:
            with block as report:
                start()
        except EnoughSteps:
            pass
        except SystemExit as leaving:
            if isinstance(leaving.code, int | None):
                return Ending(report, leaving.code or 0)
            print(leaving.code, file=sys.stderr)
            return Ending(report, 1, str(leaving.code))
        except BaseException as error:  # noqa: BLE001
            error.__traceback__ = _from_the_script(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            return Ending(
                report, _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, one_line(error)
            )
        return Ending(report, 0)


@contextmanager
def keeping_main() -> Iterator[None]:
    """Undo what `run` does to the process, for a caller that goes on afterwards."""
    before = sys.argv, [*sys.path], sys.modules["__main__"]
    try:
        yield
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = before


def _become_main(program: Program) -> None:
    """Set the arguments, the search path and an empty `__main__` as `python` does."""
    sys.argv = [program.target, *program.arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(program.target))
    sys.modules["__main__"] = ModuleType("__main__")


def _load(program: Program) -> Callable[[], object]:
    """Return the function that runs the program, or raise if there is no such program."""
    target = program.target
    if program.is_module:
        package = target.partition(".")[0]
        if not package or not importlib.util.find_spec(package):
            raise UsageError(f"there is no module named {target!r}")
        return lambda: _run_as_main(target)
    if pkgutil.get_importer(target):  # A directory or a zip file, with a `__main__.py`.
        sys.path[: not sys.flags.safe_path] = [os.path.abspath(target)]
        return lambda: _run_as_main("__main__", alter_argv=False)
    # `runpy` gives `__file__` and `sys.argv[0]` one value, but `python` makes only the first absolute.
    loader = SourceFileLoader("__main__", os.path.abspath(target))
    source, names = loader.get_data(target), vars(sys.modules["__main__"])
    names.update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
    return lambda: exec(compile(source, loader.path, "exec", dont_inherit=True), names)  # noqa: S102


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback
