"""Two passes in evaluation mode must give the same outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from neuraltypes.running.random_state import RandomState
from neuraltypes.running.state_copy import copied_state
from neuraltypes.verification.blame import blame_for_difference
from neuraltypes.verification.differences import differences, first_place, rounding
from neuraltypes.verification.equivalence import distinct_texts
from neuraltypes.verification.perturbation import starting_values
from neuraltypes.verification.report import Result, Witness, place
from neuraltypes.verification.runner import Runner, Values

_MOST_PASSES = 8
"""A model that draws random numbers gets more passes, since it may drop a layer only now and then."""


def determinism(runner: Runner) -> Result:
    with ExitStack() as stack:
        if runner.model.training:  # Some modules merge their weights in `eval()`.
            stack.enter_context(copied_state(runner.model, keep_weights=True))
            runner.model.eval()
        return _in_evaluation(runner, starting_values(runner))


def _in_evaluation(runner: Runner, values: Values) -> Result:
    with runner.afresh():
        randomness = RandomState()
        if not (first := _outputs(runner, values)):
            return Result("skipped", "the model returns no tensor")
        passes = 2 if RandomState() == randomness else _MOST_PASSES
        laters = ((at, _outputs(runner, values)) for at in range(1, passes))
        at, later = next(((at, later) for at, later in laters if _difference(first, later, 0)), (0, first))
    if not at:
        return Result("passed", f"{passes} passes in evaluation mode give the same outputs")

    # With the seed and the state of the first pass, only a kernel's order of summation can differ.
    with runner.afresh():
        is_repeatable = _difference(first, _outputs(runner, values), 0) is None
    dtypes = [t.dtype for t in (*first.values(), *runner.model.parameters()) if t.is_floating_point()]
    tolerance = 0 if is_repeatable else max(map(rounding, dtypes), default=0)
    if (found := _difference(first, later, tolerance)) is None:
        note = f"relative changes under {tolerance:.0e} were taken for rounding"
        return Result("passed", "the passes in evaluation mode give the same outputs", notes=(note,))

    def differs(old: Tensor, new: Tensor) -> bool:
        return old.shape != new.shape or bool(differences(old, new, tolerance).any())

    forward = partial(runner.forward, values)
    with runner.afresh():
        skip = partial(_repeat, forward, at - 1)
        module, blame = blame_for_difference(runner.model, forward, forward, differs, between=skip)
    name, index, (before, after) = found
    cause = "draws random numbers" if passes > 2 else "may keep state from one pass to the next"
    reason = f"{place(name, index)} is {before} in one pass in evaluation mode, and {after} in another"
    return Result(
        "failed", f"{reason}\n{blame}", Witness(name, index, module=module), (f"the model {cause}",)
    )


def _repeat(forward: Callable[[], object], times: int) -> None:
    for _ in range(times):
        forward()


def _outputs(runner: Runner, values: Values) -> Values:
    outputs = runner.forward(values)
    return {name: outputs[name].tensor.detach().clone() for name in runner.judged(outputs)}


def _difference(
    first: Values, later: Values, tolerance: float
) -> tuple[str, tuple[int, ...], tuple[str, str]] | None:
    for name, before in first.items():
        after = later.get(name)
        if after is None or after.shape != before.shape:
            return (
                name,
                (),
                (f"of shape {list(before.shape)}", "absent" if after is None else f"{list(after.shape)}"),
            )
        differs = differences(before, after, tolerance)
        if differs.any() and (differs := differs & ~(before.isnan() & after.isnan())).any():
            index = first_place(differs)
            return name, index, distinct_texts(before[index].item(), after[index].item())
    return None
