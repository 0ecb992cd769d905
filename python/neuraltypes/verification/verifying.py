"""`verify`: chooses the checks, runs them, and notes what it had to guess."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from neuraltypes.checking.decorator import typecheck
from neuraltypes.running.arguments import Arguments, arguments_for, device_of
from neuraltypes.running.nests import path_text
from neuraltypes.running.subject import Subject, Types, root_of, subject_of
from neuraltypes.running.text import headline, listing
from neuraltypes.verification.base import VerificationBase
from neuraltypes.verification.batch_norm import evaluating_batch_norms
from neuraltypes.verification.checks.batch_independence import batch_independence
from neuraltypes.verification.checks.cache_consistency import cache_consistency, has_cache
from neuraltypes.verification.checks.causality import causality
from neuraltypes.verification.checks.dead_parameters import dead_parameters
from neuraltypes.verification.checks.declared_types import declared_types
from neuraltypes.verification.checks.determinism import determinism
from neuraltypes.verification.checks.finite import finite
from neuraltypes.verification.checks.padding_invariance import padding_invariance
from neuraltypes.verification.checks.registered_parameters import registered_parameters
from neuraltypes.verification.checks.segment_isolation import packing_ports, segment_isolation
from neuraltypes.verification.default_inputs import generated_inputs
from neuraltypes.verification.report import Report, Result
from neuraltypes.verification.runner import Options, Refused, Runner, controlled, refuse_sharded

Check = str | type[VerificationBase]

_EXPERIMENTS: dict[str, Callable[[Runner], Result]] = {
    "batch_independence": batch_independence,
    "padding_invariance": padding_invariance,
    "dead_parameters": dead_parameters,
    "finite": finite,
    "determinism": determinism,
    "registered_parameters": registered_parameters,
    "segment_isolation": segment_isolation,
    "causality": causality,
    "cache_consistency": cache_consistency,
}
_NAMES = ("types", *_EXPERIMENTS)
_CAUSAL = ("causality", "cache_consistency")
_APPLIES: dict[str, Callable[[Runner], object]] = {
    "segment_isolation": packing_ports,
    "cache_consistency": has_cache,
}
"""Unless it is asked for, such a check runs only where it applies, and has no row elsewhere."""

_ROLES = {
    "lengths": "lengths",
    "mask": "a padding mask",
    "labels": "labels",
    "positions": "positions",
    "segments": "the ids of packed documents",
}


def verify(
    model: Callable[..., Any],
    inputs: Any = None,
    *,
    checks: Check | Iterable[Check] | None = None,
    causal: bool = False,
    cache: str | Callable[..., tuple[Any, Any]] | None = None,
    accept: str | Iterable[str] = (),
    input_types: Types | None = None,
    output_types: Types | None = None,
    seed: int = 0,
) -> Report:
    """Look for the bugs that have the right shape, and leave the model and the process as they were.

    What the model raises on `inputs` is passed on, unless a violated type explains it.

    Args:
        model: A module, one of its methods, or a function.
        inputs: A tuple is positional, a dict is keywords, and anything else is one argument. The default
            is `example_inputs(model)`.
        checks: Names of checks, and subclasses of `VerificationBase`. The report is not `ok` if one of
            these sees nothing. The default is every check that applies to any model.
        causal: Adds `causality`, and `cache_consistency` if the model takes `past_key_values`.
        cache: Adds `cache_consistency` for another cache or streaming state. It is the name of the argument
            that takes the state, or a function that is called with a chunk of the inputs and `state=`, and
            returns the chunk's output and the new state. The first state is `None`.
        accept: Known findings, by the name of a parameter, a module or an output. A name may hold `*`, and
            may start with a check, as in `"dead_parameters:pooler"`.
        input_types: Types for some of the arguments, by name, in the place of those that the model declares.
        output_types: The same for its results. Only these outputs are then judged for dependence.
        seed: The same seed gives the same report, whatever the random state.

    Returns:
        The result of each check, with a witness and the first module at fault for each failure.

    Examples:
        >>> import torch
        >>> from neuraltypes import verify
        >>> class Pooled(torch.nn.Embedding):
        ...     def forward(self, input_ids, attention_mask):
        ...         return super().forward(input_ids).mean(1)
        >>> list(verify(Pooled(100, 8)).problems)
        ['padding_invariance']
    """
    listed = None if checks is None else [checks] if isinstance(checks, str | type) else list(checks)
    chosen = chosen_checks(listed, causal)
    required = [*(chosen_checks(listed, False) if listed else ()), *(["causality"] if causal else ())]
    subject = subject_of(model, input_types=input_types, output_types=output_types)
    root = root_of(subject.call)
    refuse_sharded(root)
    options = Options(inputs is None, _valid_cache(cache, subject), _valid_entries(accept))
    if cache is not None:
        chosen["cache_consistency"] = "cache_consistency"
        required.append("cache_consistency")
    if options.generated:
        inputs = generated_inputs(subject.call, input_types)

    results: dict[str, Result] = {}
    with controlled(subject.call, seed):
        arguments = arguments_for(root, inputs)
        notes = [_made_up(subject, arguments)] if options.generated else []
        if "types" in chosen:
            with evaluating_batch_norms(root):
                given = input_types is not None or output_types is not None
                results["types"] = declared_types(subject, arguments, given=given)
        if names := [name for name, check in chosen.items() if check in _EXPERIMENTS]:
            # One violation should not hide the other faults.
            with typecheck.disable_checks():
                is_well_typed = all(result.status != "failed" for result in results.values())
                runner = _runner(subject, arguments, seed, options, is_well_typed)
                results |= _experiments(runner, names, required)
                notes += _guesses(runner) if isinstance(runner, Runner) else ()
    if options.generated and (result := results.get("finite")) and result.status == "failed":
        note = "the inputs were generated: pass your own if the model takes only certain values"
        results["finite"] = replace(result, notes=(*result.notes, note))
    for name, check in chosen.items():
        if not isinstance(check, str):
            with controlled(subject.call, seed):
                results[name] = _as_result(name, check(subject.call).check(inputs))  # type: ignore[arg-type]
    results = {name: _unless_accepted(name, results[name], options) for name in chosen if name in results}
    return Report(results, tuple(dict.fromkeys(required)), (*notes, *_on_accept(options)))


def chosen_checks(checks: Check | Iterable[Check] | None, causal: bool) -> dict[str, Check]:
    """Return the checks to run by name, or raise `ValueError`."""
    if checks is None:
        checks = [name for name in _NAMES if name not in _CAUSAL]
    listed = [checks] if isinstance(checks, str | type) else list(checks)
    chosen: dict[str, Check] = {}
    for check in (*listed, *_CAUSAL) if causal else listed:
        if check not in _NAMES and not (isinstance(check, type) and issubclass(check, VerificationBase)):
            raise ValueError(
                f"unknown check {check!r}: use {', '.join(_NAMES)}, or a subclass of VerificationBase"
            )
        chosen[check if isinstance(check, str) else check.__name__] = check
    if not chosen:
        raise ValueError("checks is empty, so nothing would be verified")
    return chosen


def _valid_cache(cache: object, subject: Subject) -> str | Callable[..., Any] | None:
    if isinstance(cache, str):
        if cache not in subject.parameters:
            raise ValueError(f"cache is {cache!r}, but {subject.name} takes {', '.join(subject.parameters)}")
    elif not (cache is None or callable(cache)):
        raise TypeError(f"cache must be the name of an argument or a function, not a {type(cache).__name__}")
    return cache


def _valid_entries(accept: str | Iterable[str]) -> tuple[str, ...]:
    entries = (accept,) if isinstance(accept, str) else tuple(accept)
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(
                f"accept takes names of parameters, modules or outputs, not a {type(entry).__name__}"
            )
    return entries


def _runner(
    subject: Subject, arguments: Arguments, seed: int, options: Options, is_well_typed: bool
) -> Runner | str:
    """Return the runner, or why there is none."""
    tensors = [tensor for _, tensor, _ in subject.leaves_of(arguments)]
    if str(device_of(root_of(subject.call))) == "meta" or any(tensor.is_meta for tensor in tensors):
        return "tensors on the meta device have no values"
    try:
        return Runner(subject, arguments, seed, options)
    except Exception as error:
        if is_well_typed:
            raise
        return f"the model raised {headline(error)}"


def _experiments(runner: Runner | str, names: list[str], required: list[str]) -> dict[str, Result]:
    sure = [name for name in names if name in required or name not in _APPLIES]
    if isinstance(runner, str):
        return dict.fromkeys(sure, Result("skipped", runner))
    return {name: _outcome(name, runner) for name in names if name in sure or _APPLIES[name](runner)}


def _outcome(name: str, runner: Runner) -> Result:
    """Run a check. After a finding in an accepted output, run it again without that."""
    runner.left_out, accepted = set(), None
    while True:
        try:
            result = _EXPERIMENTS[name](runner)
        except Refused as refusal:
            result = Result("skipped", f"after its first pass, {refusal}")
        output = result.witness and result.witness.output
        if not output or output in runner.left_out or not runner.options.accepts(name, output):
            return _accepted(accepted) if accepted and result.status == "skipped" else result
        runner.left_out.add(output)
        accepted = accepted or result


def _unless_accepted(name: str, result: Result, options: Options) -> Result:
    """A check that lists parameters has dealt with `accept` itself, one parameter at a time."""
    if result.status != "failed" or not (witness := result.witness):
        return result
    if witness.parameters and name != "finite":
        return result
    if any(place is not None and options.accepts(name, place) for place in (witness.module, witness.output)):
        note = "the check stops at its first finding, so this one may hide others"
        return _accepted(replace(result, notes=(*result.notes, note)))
    return result


def _accepted(failure: Result) -> Result:
    return replace(failure, status="passed", reason=f"accepted: {failure.reason}")


def _on_accept(options: Options) -> Iterator[str]:
    if used := [entry for entry in options.accept if entry in options.used]:
        yield f"accepted: {', '.join(used)}"
    if unused := [entry for entry in options.accept if entry not in options.used]:
        yield f"accept matches no finding: {', '.join(unused)}"


def _made_up(subject: Subject, arguments: Arguments) -> str:
    shapes = [f"{path_text(path)} {list(tensor.shape)}" for path, tensor, _ in subject.leaves_of(arguments)]
    return f"these inputs were made up: {', '.join(shapes) or 'none'}"


def _guesses(runner: Runner) -> Iterator[str]:
    """Say what was read from names and sizes, since no type says it."""
    roles = [
        f"{name} for {_ROLES[layout.role]}"
        for name, layout in runner.inputs.items()
        if layout.role_is_guessed
        and layout.role in _ROLES
        and (layout.role != "mask" or layout.tells_padding)
    ]
    if roles:
        yield f"guessed from the name: took {', '.join(roles)}"
    timed: dict[int, list[str]] = {}
    for name, layout in runner.inputs.items():
        if layout.time != runner.declared[name].time:
            timed.setdefault(layout.time[0], []).append(name)
    for axis, names in timed.items():
        yield f"guessed that time is axis {axis} of {listing(names, 8)}"


def _as_result(name: str, verdict: object) -> Result:
    if isinstance(verdict, Result):
        return verdict
    if verdict is None:
        raise TypeError(f"{name}.check returned None, and must return a bool or a Result")
    return Result("passed") if verdict else Result("failed", f"{name}.check returned False")
