"""The experiment behind three checks: change some inputs, and see whether certain outputs stay the same.

It compares forward passes, and so sees through integers, `detach` and a softmax, where gradients are blind.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from neuraltypes.running.random_state import RandomState
from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.verification.blame import blame_for_difference
from neuraltypes.verification.differences import InDouble, differences, first_place, occupied
from neuraltypes.verification.perturbation import rolled, varied
from neuraltypes.verification.report import Result, Witness
from neuraltypes.verification.runner import Refused, Runner, Values

_VARYING_DRAWS = "how many random numbers the model draws depends on its inputs"
_UNREPEATABLE = "the model gives different outputs for the same inputs and seed"


@dataclass(frozen=True)
class Probe:
    """Where the inputs change, and where the outputs must not. Each mask broadcasts to its tensor."""

    changed: Values
    kept: Values


@dataclass(frozen=True)
class Trial:
    """The probes of one set of inputs."""

    values: Values
    outputs: Mapping[str, Slot]
    probes: Sequence[Probe]
    axes: Mapping[str, tuple[int, ...]]
    """For each input that changes, the axes along which its values are interchangeable."""
    spreads: Callable[[str, Tensor, Tensor], bool]
    """Tells whether a change has leaked, from the input's name, its changes and an activation's."""
    reserved: frozenset[int] = frozenset()
    """Tokens that must not be replaced, beside the model's special tokens."""
    excuse: Callable[[], bool] = lambda: False
    """Tells whether a leak is harmless, because no real input could show it."""
    follow_up: Callable[[], Result | None] = lambda: None
    """A further experiment, for when the probes hold. It returns a failure, or `None`."""


@dataclass(frozen=True)
class Leak:
    witness: Witness
    blame: str


@dataclass
class Search:
    """Looks for a leak in one trial, in one precision."""

    runner: Runner
    trial: Trial
    tolerance: float = 0
    in_double: bool = False
    probed: int = 0
    """How many probes have held."""
    responsive: bool = False
    """Whether any change has reached any output."""
    refusals: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._variants: dict[tuple[str, int], Tensor] = {}
        self._baseline: Values = {name: slot.tensor for name, slot in self.trial.outputs.items()}
        self._randomness: RandomState | None = None
        layouts = self.runner.layouts(self.trial.outputs)
        self._signals = {name for name, layout in layouts.items() if layout.is_content}
        self._with_nan = {name for name in layouts if _has_nan(self._baseline[name])}

    @property
    def is_conclusive(self) -> bool:
        """Whether every probe has held, and the outputs do respond to the inputs."""
        return self.responsive and self.probed == sum(bool(probe.kept) for probe in self.trial.probes)

    def suspect(self) -> tuple[Probe, Values] | None:
        """Return the first probe that does not hold, with the values that it put in."""
        if self.in_double:
            self._rerun_baseline()
        for at, probe in enumerate(self.trial.probes):
            if self.responsive and not probe.kept:
                continue
            for replacements in self._replacements(probe, self.runner.seed + at % 2):
                try:
                    if self._moved(probe, replacements):
                        return probe, replacements
                except Refused as refusal:
                    self.refusals.append(str(refusal))
                else:
                    self.probed += bool(probe.kept)
                    break
        return None

    def explain(self, probe: Probe, replacements: Values) -> Leak:
        """Narrow a probe that does not hold down to one place, and follow that through the model."""
        if self._moved(replace(probe, changed={}), {}):
            raise Refused(_UNREPEATABLE)
        # Two passes may draw as many random numbers by chance, and still hand them to other samples.
        everywhere = Probe(dict.fromkeys(replacements, torch.tensor(True, device="cpu")), {})
        for seed in self.runner.seed, self.runner.seed + 1:
            try:
                self._run(everywhere, {name: self._varied(name, seed) for name in replacements})
            except Refused:
                continue
            if RandomState() != self._randomness:
                raise Refused(_VARYING_DRAWS)
        probe = self._narrowed(probe, replacements)
        if (found := self._moved(probe, replacements)) is None:
            raise Refused(_UNREPEATABLE)
        output, moved = found
        source = next(name for name in probe.changed if name in replacements)
        mask = probe.changed[source]
        index = tuple(
            at if axis in self.trial.axes[source] else None for axis, at in enumerate(first_place(mask))
        )
        module, blame = self._blame(probe, replacements, partial(self.trial.spreads, source, mask))
        return Leak(Witness(output, first_place(moved), source, index, module=module), blame)

    def _varied(self, name: str, seed: int) -> Tensor:
        if (name, seed) not in self._variants:
            tensor, layout = self.trial.values[name], self.runner.inputs[name]
            self._variants[name, seed] = varied(
                self.runner, tensor, layout, self.trial.axes[name], seed, self.trial.reserved
            )
        return self._variants[name, seed]

    def _replacements(self, probe: Probe, seed: int) -> Iterator[Values]:
        """Yield ever smaller changes, for a model that rejects some inputs."""
        values, axes, layouts = self.trial.values, self.trial.axes, self.runner.inputs
        fresh = {name: self._varied(name, seed) for name in probe.changed}
        yield fresh
        data = [name for name in fresh if layouts[name].role in ("data", "ids")]
        if 0 < len(data) < len(fresh):
            yield {name: fresh[name] for name in data}
        if data:
            yield {name: rolled(values[name], axes[name]) for name in data}
        if len(data) > 1:
            yield {data[0]: fresh[data[0]]}

    def _run(self, probe: Probe, replacements: Values) -> Values:
        values = dict(self.trial.values)
        for name in probe.changed.keys() & replacements.keys():
            mask = probe.changed[name].to(values[name].device)
            values[name] = torch.where(mask, replacements[name], values[name])
        with InDouble() if self.in_double else nullcontext():
            return {name: slot.tensor for name, slot in self.runner.run(values).items()}

    def _rerun_baseline(self) -> None:
        self._baseline = self._run(Probe({}, {}), {})
        self._randomness = RandomState()

    def _moved(self, probe: Probe, replacements: Values) -> tuple[str, Tensor] | None:
        """Return an output that changed where it must not, and where."""
        outputs = self._run(probe, replacements)
        for name, before in self._baseline.items():
            is_wanted = name in probe.kept or (name in self._signals and not self.responsive)
            if not is_wanted or name not in outputs or outputs[name].ndim != before.ndim:
                continue
            differs = differences(before, outputs[name], self.tolerance)
            if name in self._with_nan and before.shape == outputs[name].shape:
                differs &= ~(before.isnan() & outputs[name].isnan())
            if name in self._signals and not self.responsive:
                self.responsive = bool(differs.any())
            if name in probe.kept and (moved := differs & probe.kept[name].to(differs.device)).any():
                self._rule_out_other_causes(before, outputs[name])
                return name, moved
        return None

    def _rule_out_other_causes(self, before: Tensor, after: Tensor) -> None:
        """Raise `Refused` if a sound model could show this difference too, through randomness or a NaN."""
        randomness = RandomState()
        if self._randomness is None:
            self._rerun_baseline()
        if randomness != self._randomness:
            raise Refused(_VARYING_DRAWS)
        if _has_nan(after) and not _has_nan(before):  # Even a weight of zero passes a NaN on.
            raise Refused("the model returned NaN")

    def _narrowed(self, probe: Probe, replacements: Values) -> Probe:
        def leaks(changed: Values) -> bool:
            try:
                return self._moved(replace(probe, changed=changed), replacements) is not None
            except Refused:
                return False

        changed = {name: mask for name, mask in probe.changed.items() if name in replacements}
        source = next((name for name in changed if len(changed) == 1 or leaks({name: changed[name]})), None)
        if source is None:
            return probe
        mask = changed[source]
        for axis in range(mask.ndim):
            while len(places := occupied(mask, axis).nonzero()) > 1:
                shape = [-1 if at == axis else 1 for at in range(mask.ndim)]
                lower = (torch.arange(mask.shape[axis], device="cpu") < places[len(places) // 2]).view(shape)
                half = next((half for half in (mask & lower, mask & ~lower) if leaks({source: half})), None)
                if half is None:
                    break
                mask = half
        return replace(probe, changed={source: mask})

    def _blame(
        self, probe: Probe, replacements: Values, spreads: Callable[[Tensor], bool]
    ) -> tuple[str, str]:
        def has_spread(old: Tensor, new: Tensor) -> bool:
            if old.shape != new.shape:
                return False
            differs = differences(old, new, self.tolerance).cpu()
            return bool(differs.any()) and spreads(differs)

        passes = partial(self._run, probe, {}), partial(self._run, probe, replacements)
        return blame_for_difference(self.runner.model, *passes, has_spread)


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any())
