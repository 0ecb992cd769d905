"""Finds the calls of compiled functions, and makes them run eagerly."""

from types import CodeType, FrameType

from torch._dynamo import eval_frame

COMPILED_CALL = next(
    each
    for each in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    if isinstance(each, CodeType) and each.co_name == "compile_wrapper"
)
"""The code of the function that `torch.compile` returns."""

_BUILT_ON_DYNAMO = ("torch._higher_order_ops.", "torch.nn.attention.")


def compiled_call_around(frame: FrameType | None) -> FrameType | None:
    """Return the outermost call of a compiled function that `frame` runs in."""
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code is COMPILED_CALL else outermost
        frame = frame.f_back
    return outermost


def function_of(compiled_call: FrameType) -> object:
    """Return the function that was given to `torch.compile`."""
    return compiled_call.f_locals["fn"]


def needs_compiling(compiled_call: FrameType) -> bool:
    """Tell whether a call is an export or one of torch's own, such as that of `cond` or `flex_attention`.

    Run eagerly, those give no gradient to the parameters that their functions close over.
    """
    home = getattr(function_of(compiled_call), "__module__", None) or ""
    return compiled_call.f_locals["self"].export or home.startswith(_BUILT_ON_DYNAMO)


class Stances:
    """Sets Dynamo's stance for one compiled call at a time, which `set_stance` refuses to do inside one."""

    def __init__(self) -> None:
        self._before: list[eval_frame.DynamoStance] = []

    def enter(self, eager: bool) -> None:
        """Give the call that is starting the stance `force_eager`, or else the user's own."""
        self._before.append(eval_frame._stance)
        eval_frame._stance = eval_frame.DynamoStance("force_eager") if eager else self._before[0]

    def leave(self) -> None:
        """Restore the stance from before the matching `enter`."""
        eval_frame._stance = self._before.pop()
