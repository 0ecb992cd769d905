"""A batch of eight tensors whose sizes agree, in a dataclass or a dict."""

from dataclasses import make_dataclass
from functools import partial
from typing import Any, Literal, TypedDict

import torch

from benchmarks.annotating import decorator, tensor
from benchmarks.cases import Case
from benchmarks.contenders import JAXTYPING, JAXTYPING_ANNOTATIONS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import Cheaper

FIELDS: dict[str, tuple[Literal["float", "int", "bool"], str]] = {
    "audio": ("float", "B T D"),
    "audio_mask": ("bool", "B T"),
    "audio_lengths": ("int", "B"),
    "tokens": ("int", "B U"),
    "token_mask": ("bool", "B U"),
    "token_lengths": ("int", "B"),
    "speaker": ("float", "B D"),
    "weights": ("float", "B"),
}
SIZES = {"B": 4, "T": 16, "D": 32, "U": 8}
DTYPES = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}
VALUES = {
    name: torch.zeros([SIZES[axis] for axis in shape.split()], dtype=DTYPES[dtype])
    for name, (dtype, shape) in FIELDS.items()
}
WRONG_VALUES = VALUES | {"weights": torch.zeros(5)}


def annotations(contender: Contender) -> dict[str, Any]:
    return {name: tensor(contender, dtype, shape) for name, (dtype, shape) in FIELDS.items()}


def as_dataclass(contender: Contender) -> Any:
    return make_dataclass("Batch", annotations(contender).items())


def as_typed_dict(contender: Contender) -> Any:
    return TypedDict("Batch", annotations(contender))  # type: ignore[operator]


def passing(record: Any, contender: Contender) -> Overhead:
    if contender == JAXTYPING:
        return passing_fields(contender)  # it does not look inside a record that is passed

    def bare(batch: object) -> None:
        pass

    bare.__annotations__["batch"] = batch_class = record(contender)
    return Overhead(
        "function(batch)",
        {"function": decorator(contender)(bare), "batch": batch_class(**VALUES)},
        bare={"function": bare},
        wrong={"batch": batch_class(**WRONG_VALUES)},
    )


def passing_fields(contender: Contender) -> Overhead:
    def bare(audio, audio_mask, audio_lengths, tokens, token_mask, token_lengths, speaker, weights):  # type: ignore[no-untyped-def]
        pass

    bare.__annotations__ = annotations(contender)
    return with_fields(decorator(contender)(bare), bare)


def constructing(contender: Contender) -> Overhead:
    return with_fields(decorator(contender)(as_dataclass(contender)), as_dataclass(contender))


def with_fields(checked: object, bare: object) -> Overhead:
    return Overhead(
        f"function({', '.join(FIELDS)})",
        {"function": checked, **VALUES},
        bare={"function": bare},
        wrong=WRONG_VALUES,
    )


TARGETS = [Cheaper(SPEC, JAXTYPING, 100), Cheaper(JAXTYPING_ANNOTATIONS, JAXTYPING, 100)]

CASES = [
    Case("passing a dataclass of 8", partial(passing, as_dataclass), TARGETS),
    Case("passing a TypedDict of 8", partial(passing, as_typed_dict), TARGETS),
    Case("constructing a dataclass of 8", constructing, TARGETS),
]
