"""The `with watch()` block."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.watching.ignoring import Ignored
from neuraltypes.watching.watch_report import WatchReport
from neuraltypes.watching.watcher import Watcher

_watchers: list[Watcher] = []
"""One for each open block. Only the innermost is attached."""


def watch(
    *, ignore: Iterable[str | tuple[str, str]] = (), compiled: bool = True
) -> AbstractContextManager[WatchReport]:
    """Look for silent bugs in the training loop that runs inside a `with` block.

    It watches the first three optimizer steps, then ever rarer ones, and the first evaluation pass. A
    violated declaration raises `NeuralTypeError`. Anything else is a finding: it gives one
    `NeuralTypeWarning` and is kept in the report. Some findings come only when the block ends.

    Args:
        ignore: What not to report. Each item is a rule, such as `"broadcast"`, or a rule and a place, such
            as `("broadcast", "train.py:12")`. A place is a file, a file and line, or a module's path.
        compiled: Whether to look inside `torch.compile` code, which then runs eagerly in watched steps.
            Pass `False` to leave it compiled, for example if an eager step does not fit in memory.

    Returns:
        A context manager that gives the `WatchReport`.

    Examples:
        >>> import torch, neuraltypes
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with neuraltypes.watch() as report:
        ...     for _ in range(3):
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        >>> [finding.rule for finding in report.findings]
        ['stale gradient']
    """
    return watching(Ignored(ignore), compiled)


@contextmanager
def watching(ignored: Ignored, compiled: bool, steps: int | None = None) -> Iterator[WatchReport]:
    """The block of `watch`. After `steps` optimizer steps, the step raises `EnoughSteps`.

    A block inside another takes over, and passes its steps and findings on.
    """
    outer = _watchers[-1] if _watchers else None
    if outer and outer.thread != threading.get_ident():
        raise RuntimeError("another thread is inside watch(), which can follow one thread at a time")
    report = WatchReport(
        ignored | outer.report.ignored if outer else ignored, outer.report if outer else None
    )
    if outer:
        steps = outer.last_step and outer.last_step - outer.report.steps
        outer.detach()
    watcher = Watcher(report, compiled, steps)
    _watchers.append(watcher)
    try:
        watcher.attach()
        yield report
    except BaseException as error:
        report.failing = True
        if isinstance(error, NeuralTypeError) and isinstance(
            found := getattr(error, "finding", None), Finding
        ):
            report.add(found, warn=False)
        raise
    finally:
        if watcher in _watchers:  # It is not in a forked child.
            _watchers.remove(watcher)
            try:
                watcher.detach()
                watcher.conclude()
            finally:
                if outer:
                    outer.report.watched_steps += (outer.report.steps + at for at in report.watched_steps)
                    outer.report.steps += report.steps
                    outer.attach()


def _before_fork() -> None:
    """Read the values that are pending on a GPU, since a forked child cannot use CUDA."""
    if _watchers:
        _watchers[-1].settle()


def _after_fork_in_child() -> None:
    """A forked process, such as a `DataLoader`'s worker, would otherwise be watched for all its life."""
    if _watchers:
        _watchers[-1].abandon()
    _watchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
