"""The engine that `trace` and `watch` share."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from neuraltypes.checking.observing import observed_by
from neuraltypes.graph.flow.findings import Finding
from neuraltypes.graph.flow.following import Following
from neuraltypes.graph.flow.module_calls import Calls
from neuraltypes.graph.flow.recording import Recording


class Engine:
    """Follows the tensors of this thread between `start` and `stop`, and reports what the rules find."""

    def __init__(
        self,
        report: Callable[[Finding], None],
        raises: bool = True,
        ignores: Callable[[Finding], bool] | None = None,
    ) -> None:
        self._report, self._raises, self._ignores = report, raises, ignores
        self._stack: ExitStack[Any] | None = None
        self._recording = Recording()
        self.on_backward: Callable[[list[Tensor]], None] | None = None

    @property
    def running(self) -> bool:
        return self._stack is not None

    def start(self) -> None:
        if self._stack is None:
            self._stack, self._recording = ExitStack(), Recording()
            self._stack.enter_context(observed_by(Calls(self._recording, nn.Module())._checked))
            self._stack.enter_context(Following(self._recording))

    def settle(self) -> None:
        while self._recording.violations:
            each = self._recording.violations.pop(0)
            self._report(Finding("meaning", each.problem, (), each.hint, each.location, each.module))

    def stop(self) -> None:
        if self._stack is not None:
            stack, self._stack = self._stack, None
            stack.close()
            self.settle()
