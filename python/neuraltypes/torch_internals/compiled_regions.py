"""Finds the calls of compiled functions, and makes them run eagerly."""

from types import CodeType, FrameType

from torch._dynamo import eval_frame

COMPILED_CALL = next(
    each
    for each in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    if isinstance(each, CodeType) and each.co_name == "compile_wrapper"
)
"""The code of the function that `torch.compile` returns."""


def compiled_call_around(frame: FrameType | None) -> FrameType | None:
    """Return the outermost call of a compiled function that `frame` runs in."""
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code is COMPILED_CALL else outermost
        frame = frame.f_back
    return outermost


def function_of(compiled_call: FrameType) -> object:
    return compiled_call.f_locals["fn"]


class ForcedEager:
    """The stance `force_eager`, from now until `release`.

    `torch.compiler.set_stance` has to be undone in order, but a user's own block may open before a release
    and close after it, which brings our stance back. So a release turns that very object into the old stance.
    """

    def __init__(self) -> None:
        self._before = eval_frame._stance
        self._stance = eval_frame._stance = eval_frame.DynamoStance("force_eager")

    def release(self) -> None:
        vars(self._stance).update(vars(self._before))
        if eval_frame._stance is self._stance:
            eval_frame._stance = self._before
