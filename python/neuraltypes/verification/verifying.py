"""`verify`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from neuraltypes.checking.decorator import typecheck
from neuraltypes.running.arguments import Arguments, arguments_for, device_of
from neuraltypes.running.subject import Subject, Types, subject_of
from neuraltypes.running.text import headline
from neuraltypes.verification.base import VerificationBase
from neuraltypes.verification.batch_norm import evaluating_batch_norms
from neuraltypes.verification.checks.batch_independence import batch_independence
from neuraltypes.verification.checks.causality import causality
from neuraltypes.verification.checks.dead_parameters import dead_parameters
from neuraltypes.verification.checks.declared_types import declared_types
from neuraltypes.verification.checks.finite import finite
from neuraltypes.verification.checks.padding_invariance import padding_invariance
from neuraltypes.verification.default_inputs import generated_inputs
from neuraltypes.verification.report import Report, Result
from neuraltypes.verification.runner import Refused, Runner, controlled, verifiable

Check = str | type[VerificationBase]

_EXPERIMENTS: dict[str, Callable[[Runner], Result]] = {
    "batch_independence": batch_independence,
    "padding_invariance": padding_invariance,
    "causality": causality,
    "dead_parameters": dead_parameters,
    "finite": finite,
}
_NAMES = ("types", *_EXPERIMENTS)


def verify(
    model: nn.Module,
    inputs: Any = None,
    *,
    checks: Check | Iterable[Check] | None = None,
    causal: bool = False,
    input_types: Types | None = None,
    output_types: Types | None = None,
    seed: int = 0,
) -> Report:
    """Look for the bugs that have the right shape, and leave the model and the process as they were.

    In `inputs`, a tuple is positional, a dict is keywords, and anything else is one argument; the default is
    `example_inputs(model)`. `checks` holds names and subclasses of `VerificationBase`; the default is every
    name but `"causality"`, which `causal` adds. `input_types` and `output_types` describe a model that
    declares none. What the model raises on `inputs` is passed on, unless a violated type explains it.
    """
    chosen = chosen_checks(checks, causal)
    model = verifiable(model)
    subject = subject_of(model, input_types=input_types, output_types=output_types)
    if generated := inputs is None:
        inputs = generated_inputs(model, None if input_types is None else subject.plan)

    results: dict[str, Result] = {}
    with controlled(model, seed):
        arguments = arguments_for(model, inputs)
        if "types" in chosen:
            given = input_types is not None or output_types is not None
            with evaluating_batch_norms(model):
                results["types"] = declared_types(model, subject, arguments, given=given)
        if names := [name for name, check in chosen.items() if check in _EXPERIMENTS]:
            results |= _experiments(model, subject, arguments, names, seed, Report(results).ok)
    if generated and (result := results.get("finite")) and result.status == "failed":
        note = "the inputs were generated: pass your own if the model takes only certain values"
        results["finite"] = replace(result, notes=(*result.notes, note))
    for name, check in chosen.items():
        if not isinstance(check, str):
            with controlled(model, seed):
                results[name] = _as_result(name, check(model).check(inputs))
    return Report({name: results[name] for name in chosen})


def chosen_checks(checks: Check | Iterable[Check] | None, causal: bool) -> dict[str, Check]:
    """Return the checks to run by name, or raise `ValueError`."""
    if checks is None:
        checks = [name for name in _NAMES if causal or name != "causality"]
    listed = [checks] if isinstance(checks, str | type) else list(checks)
    chosen: dict[str, Check] = {}
    for check in (*listed, "causality") if causal else listed:
        if check not in _NAMES and not (isinstance(check, type) and issubclass(check, VerificationBase)):
            raise ValueError(
                f"unknown check {check!r}: use {', '.join(_NAMES)}, or a subclass of VerificationBase"
            )
        chosen[check if isinstance(check, str) else check.__name__] = check
    if not chosen:
        raise ValueError("checks is empty, so nothing would be verified")
    return chosen


def _experiments(
    model: nn.Module, subject: Subject, arguments: Arguments, names: list[str], seed: int, well_typed: bool
) -> dict[str, Result]:
    tensors = [tensor for _, tensor, _ in subject.leaves_of(arguments)]
    if str(device_of(model)) == "meta" or any(tensor.is_meta for tensor in tensors):
        return dict.fromkeys(names, Result("skipped", "tensors on the meta device have no values"))
    # One violation should not hide the other faults.
    with typecheck.disable_checks():
        try:
            runner = Runner(model, subject, arguments, seed)
        except Exception as error:
            if well_typed:
                raise
            return dict.fromkeys(names, Result("skipped", f"the model raised {headline(error)}"))
        return {name: _outcome(name, runner) for name in names}


def _outcome(name: str, runner: Runner) -> Result:
    try:
        return _EXPERIMENTS[name](runner)
    except Refused as refusal:
        return Result("skipped", f"after its first pass, {refusal}")


def _as_result(name: str, verdict: object) -> Result:
    if isinstance(verdict, Result):
        return verdict
    if verdict is None:
        raise TypeError(f"{name}.check returned None, and must return a bool or a Result")
    return Result("passed") if verdict else Result("failed", f"{name}.check returned False")
