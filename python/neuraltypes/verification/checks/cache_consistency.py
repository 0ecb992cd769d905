"""Decoding step by step or in chunks, with a cache, must give the outputs of one full pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from neuraltypes.running.roles import CACHED_STEPS, cache_in, usual_port
from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.running.text import listing
from neuraltypes.signatures import signature_of
from neuraltypes.verification.alignment import Alignment
from neuraltypes.verification.blame import blame_for_difference
from neuraltypes.verification.dependence import reveal_dependences
from neuraltypes.verification.differences import differences
from neuraltypes.verification.equivalence import Mismatch, Pair, first_mismatch
from neuraltypes.verification.perturbation import starting_values
from neuraltypes.verification.report import Result, Witness, place
from neuraltypes.verification.runner import Refused, Runner, Values
from neuraltypes.verification.timelines import Timeline

_SINGLE_STEPS = 32
"""A longer sequence starts with one chunk, as a prompt does."""


def has_cache(runner: Runner) -> bool:
    return runner.cache_argument is not None or callable(runner.options.cache)


def cache_consistency(runner: Runner) -> Result:
    if not has_cache(runner):
        return Result(
            "skipped", f"{runner.subject.name} takes no past_key_values: describe its state with cache="
        )

    def prepare() -> None:
        runner.set_training(False)
        reveal_dependences(runner)

    with runner.altered(prepare):
        values = starting_values(runner)
        outputs = runner.run(values)
        alignment = Alignment(runner, runner.sequences, values, outputs)
        timeline = next((each for each in alignment.decoded() if alignment.followers(each)), None)
        if timeline is None:
            return Result("skipped", "no output has a time axis that follows an input's")
        if all(port.role == "labels" for port in timeline.ports):
            return Result("skipped", "the decoder is fed its labels, shifted: pass decoder_input_ids instead")
        return _Decoding(runner, alignment, timeline, values, outputs).judge()


@dataclass
class _Decoding:
    runner: Runner
    alignment: Alignment
    timeline: Timeline
    values: Values
    outputs: dict[str, Slot]

    def __post_init__(self) -> None:
        followers = self.alignment.followers(self.timeline)
        names = [name for name, _ in followers]
        self.axes = {name: axis for name, axis in followers if names.count(name) == 1}
        """The time axis of each output that is compared. A map of attention has two, and is not."""
        self._masks_the_cache = False
        self.steps = self.alignment.valid_steps(self.values, self.outputs, measure=False)

    def judge(self) -> Result:
        covered: list[str] = []
        notes: list[str] = []
        for way, cuts in self._schedules().items():
            try:
                found = self._mismatch(cuts, notes)
            except Refused as refusal:
                notes.append(f"decoding {way} could not be judged, because {refusal}")
                continue
            if found:
                return self._failure(found, way, cuts, notes)
            covered.append(way)
        if not covered:
            return Result("skipped", notes[0] if notes else "the sequence is too short to be divided")
        ports = listing([port.name for port in self.timeline.ports])
        return Result("passed", f"{ports}, decoded {' and '.join(covered)}", notes=tuple(notes))

    def _mismatch(self, cuts: list[int], notes: list[str]) -> Mismatch | None:
        """Attention takes a mask over the cached steps too, and a recurrence only over the new ones."""
        has_mask = any(marker.role == "mask" for marker in self.timeline.markers)
        found: dict[bool, Mismatch] = {}
        refusals = []
        for whole in (True, False) if has_mask else (False,):
            self._masks_the_cache = whole
            try:
                if (mismatch := first_mismatch(self.runner, partial(self._pairs, cuts))) is None:
                    return None
                found[whole] = mismatch
            except Refused as refusal:
                refusals.append(refusal)
        if not found:
            raise refusals[0]
        self._masks_the_cache, mismatch = next(iter(found.items()))
        if refusals and not self._masks_the_cache:
            notes.append(f"the mask covered only the new steps, because with the cached ones {refusals[0]}")
        return mismatch

    def _schedules(self) -> dict[str, list[int]]:
        """Return the steps at which the sequence is cut. A model with a stride gets whole frames."""
        size = self.timeline.size
        frames = min(
            (self.alignment.outputs[name].shape[axis] for name, axis in self.axes.items()), default=size
        )
        stride, valid = max(round(size / max(frames, 1)), 1), self.timeline.valid(self.values)
        first = max(1, -(-self._prompt() // stride))
        if valid is not None and any(marker.role == "lengths" for marker in self.timeline.markers):
            size = int(valid.sum(1).min())  # Few models take a length of zero.
        if (count := size // stride) <= first:
            return {}
        third = max((count - first) // 3, 1)
        cuts = {
            "step by step": [*range(max(first, count - _SINGLE_STEPS), count + 1)],
            "in chunks": sorted({min(first + third, count - 1), min(first + 2 * third + 1, count), count}),
        }
        return {way: [0, *(stride * cut for cut in each)] for way, each in cuts.items()}

    def _prompt(self) -> int:
        """Return how many steps the first chunk needs, to cover left padding and an image's tokens."""
        valid = self.timeline.valid(self.values)
        needed = [1 if valid is None else int(valid.byte().argmax(1).max()) + 1]
        placeholders = self._placeholders()
        for port in self.timeline.ports:
            if port.role == "ids" and placeholders:
                tokens = torch.tensor(placeholders, dtype=torch.long, device="cpu")
                places = torch.isin(port.by_step(self.values[port.name]), tokens).nonzero()
                needed += [step + 1 for step in places[:, 1].tolist()]
        return max(needed)

    def _call(self, start: int, end: int, state: Any) -> tuple[dict[str, Slot], Any]:
        """Run the steps from `start` to `end`, and return their outputs and the new state."""
        runner, argument = self.runner, self.runner.cache_argument
        chunk = self.alignment.with_steps(self.values, self.timeline, torch.arange(start, end, device="cpu"))
        if self._masks_the_cache:
            so_far = self.alignment.with_steps(self.values, self.timeline, torch.arange(end, device="cpu"))
            chunk |= {mask.name: so_far[mask.name] for mask in self.timeline.markers if mask.role == "mask"}
        arguments = runner.arguments(chunk)
        if callable(step := runner.options.cache):
            result, state = step(*arguments.args, **arguments.kwargs, state=state)
            return _renamed(runner.slots(result), self.outputs), state
        assert argument
        named = {
            name: value
            for name, value in runner.subject.named(arguments).items()
            if self._is_passed(name, start)
        }
        if start or argument not in named:
            named[argument] = state
        named |= {name: start for name in CACHED_STEPS if name in runner.subject.parameters}
        if (positions := self._multimodal_positions()) is not None:
            named["position_ids"] = positions[..., start:end]
        if "use_cache" in runner.subject.parameters:
            named["use_cache"] = True
        result = runner.subject.call(**named)
        if (state := cache_in(result, argument)) is None:
            raise Refused(f"the model returned no {argument}: describe its state with cache=")
        return _renamed(runner.slots(result), self.outputs), state

    def _multimodal_positions(self) -> Tensor | None:
        """Return the `position_ids` that `generate` gives Qwen2-VL and its like. Decoding needs them."""
        subject = self.runner.subject
        named = subject.named(self.runner.arguments(self.values))
        owner = next((each for each in self.runner.model.modules() if hasattr(each, "get_rope_index")), None)
        if owner is None or "position_ids" not in subject.parameters or named.get("position_ids") is not None:
            return None
        if (ids := named.get("input_ids")) is None:
            return None
        index: Any = owner.get_rope_index
        given = {"mm_token_type_ids": torch.zeros_like(ids)} | named
        positions: Tensor = index(**{n: given[n] for n in signature_of(index).parameters if n in given})[0]
        return positions

    def _is_passed(self, name: str, start: int) -> bool:
        """Labels are for whole sequences. The cache holds an image that was put among the prompt's tokens."""
        usual, part = usual_port(name), self.runner.subject.parameters.get(name)
        if usual is None or (part is not None and part.default is part.empty):
            return True
        if any(port.name == name for port in self.timeline.ports):
            return True
        is_cached = start > 0 and not self.timeline.is_for_decoder and bool(self._placeholders())
        return usual.role != "labels" and not (is_cached and (usual.medium or name == "input_features"))

    def _placeholders(self) -> list[int]:
        special = self.runner.special_tokens
        return [token for kind in ("image", "video", "audio") for token in special.get(kind, ())]

    def _pairs(self, cuts: list[int]) -> Iterator[Pair]:
        full, state = self.runner.run(self.values), None
        decoded = {name: full[name].tensor.clone() for name in self.axes}
        filled = {
            name: torch.zeros(decoded[name].shape[axis], dtype=torch.bool, device="cpu")
            for name, axis in self.axes.items()
        }
        with self.runner.afresh(), torch.no_grad():
            for start, end in pairwise(cuts):
                outputs, state = self._call(start, end, state)
                for name, axis in self.axes.items():
                    if name not in outputs or outputs[name].tensor.ndim != decoded[name].ndim:
                        continue
                    piece, whole = outputs[name].tensor, decoded[name]
                    # A decoder may return only the last step of a chunk. With a stride, frames follow on.
                    is_aligned = whole.shape[axis] == self.timeline.size
                    if is_aligned and piece.shape[axis] > end - start:
                        raise Refused(f"{name} had {piece.shape[axis]} steps for a chunk of {end - start}")
                    at = end - piece.shape[axis] if is_aligned else int(filled[name].sum())
                    count = min(piece.shape[axis], whole.shape[axis] - at)
                    whole.narrow(axis, at, count).copy_(piece.narrow(axis, 0, count))
                    filled[name][at : at + count] = True
        for name in self.axes:
            if filled[name].any():
                yield Pair(name, full[name].tensor, decoded[name], self.alignment.valid(name, self.steps))

    def _failure(self, found: Mismatch, way: str, cuts: list[int], notes: list[str]) -> Result:
        axis, size = self.axes[found.name], self.timeline.size
        step = found.index[axis] * size // self.alignment.outputs[found.name].shape[axis]
        chunks = list(pairwise(cuts))
        at = next((at for at, (_, end) in enumerate(chunks) if step < end), len(chunks) - 1)
        (start, end), state = chunks[at], None
        valid = self.timeline.valid(self.values)

        def earlier_chunks() -> None:
            nonlocal state
            for chunk in chunks[:at]:
                _, state = self._call(*chunk, state)

        def is_wrong(old: Tensor, new: Tensor) -> bool:
            if new.dtype is torch.bool:  # A mask has another shape with a cache, or is not needed.
                return False
            for axis, (whole, part) in enumerate(zip(old.shape, new.shape, strict=True)):
                if whole != part:
                    if not 0 <= (first := end * whole // size - part) <= whole - part or whole > size:
                        return False
                    old = old.narrow(axis, first, part)
            differs = differences(old, new, found.tolerance)
            if valid is not None and differs.shape[:2] == (len(valid), end - start):
                differs = differs[valid[:, start:end].to(differs.device)]
            return bool(differs.any())

        with found.precision(), self.runner.afresh(), torch.no_grad():
            full = partial(self.runner.run, self.values)
            module, blame = blame_for_difference(
                self.runner.model, full, lambda: self._call(start, end, state), is_wrong, earlier_chunks
            )
        expected, actual = found.values
        port = self.timeline.ports[0]
        index = tuple(start if axis in port.time else None for axis in range(len(port.shape)))
        reason = (
            f"{place(found.name, found.index)} is {expected} in the full pass, and {actual} when decoded "
            f"{way}, in the call that starts at {place(port.name, index)}\n{blame}"
        )
        return Result(
            "failed", reason, Witness(found.name, found.index, port.name, index, module=module), tuple(notes)
        )


def _renamed(chunk: dict[str, Slot], full: dict[str, Slot]) -> dict[str, Slot]:
    """A model may return a bare tensor without a cache and a tuple with one. Then its first tensors match."""
    ours, theirs = (
        next((name for name, slot in side.items() if slot.tensor.ndim), "") for side in (chunk, full)
    )
    return chunk if ours == theirs or not ours else {theirs: chunk[ours]}
