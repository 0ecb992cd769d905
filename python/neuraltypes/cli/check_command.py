"""`neuraltypes check`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from neuraltypes.cli.importing import prepare
from neuraltypes.cli.outcomes import Outcome, UsageError
from neuraltypes.cli.targets import load
from neuraltypes.graph.flow.trace import trace, traceable_inputs
from neuraltypes.inputs.examples import GIVE_INPUTS
from neuraltypes.running.text import place_of
from neuraltypes.verification.verifying import verify


def check(
    target: str, sizes: Mapping[str, int], trusted: Sequence[str], causal: bool, graph: str | None
) -> Outcome:
    """Trace and verify the model that `target` names."""
    prepare()
    model, inputs = load(target, trusted)
    if inputs is None:
        inputs = _generated(model, sizes)
    elif sizes:
        raise UsageError(f"--size does not apply, since {target} supplies the inputs")
    flow = trace(model, inputs)
    if graph is not None:
        flow.save(graph)
    shown = report = verify(model, inputs, causal=causal)
    if flow.violations:
        types = replace(report.results["types"], reason="see above")
        shown = replace(report, results={**report.results, "types": types})
    data = {"trace": flow.to_dict(), "verification": report.to_dict()}
    return Outcome(flow.ok and report.ok, f"{flow}\n\n{shown}", data)


def _generated(model: nn.Module, sizes: Mapping[str, int]) -> Any:
    try:
        return traceable_inputs(model, sizes)
    except ValueError as error:
        if place_of(error):  # The user's own code raised it.
            raise
        advice = re.sub(r"sizes=\{(.*?)\} to example_inputs", _as_options, str(error))
        advice = advice.replace(GIVE_INPUTS, "have the factory return the pair (model, inputs)")
        raise UsageError(advice) from error


def _as_options(sizes: re.Match[str]) -> str:
    return " ".join(f"--size {name}={size}" for name, size in re.findall(r"'(.*?)': ([\d.]+)", sizes[1]))
