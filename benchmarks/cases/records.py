"""A batch of eight tensors whose sizes agree, in a record or a mapping.

No peer checks every field of a record that is passed or returned, so they get the eight tensors one by one.
"""

from dataclasses import make_dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict

import torch

from benchmarks.annotating import DType, checked, method_overhead, tensor
from benchmarks.cases import Case
from benchmarks.contenders import DLTYPE, JAXTYPING, JAXTYPING_ANNOTATIONS, NATIVE, NEMO, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest, Cheaper

FIELDS: dict[str, tuple[DType, str]] = {
    "audio": ("float", "B T D"),
    "audio_mask": ("bool", "B T"),
    "audio_lengths": ("int", "B"),
    "tokens": ("int", "B U"),
    "token_mask": ("bool", "B U"),
    "token_lengths": ("int", "B"),
    "speaker": ("float", "B D"),
    "weights": ("float", "B"),
}
ANNOTATING_PEERS = (JAXTYPING, DLTYPE)
SIZES = {"B": 4, "T": 16, "D": 32, "U": 8}
DTYPES = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}
VALUES = {
    name: torch.zeros([SIZES[axis] for axis in shape.split()], dtype=DTYPES[dtype])
    for name, (dtype, shape) in FIELDS.items()
}
WRONG_VALUES = VALUES | {"weights": torch.zeros(5)}


def annotations(contender: Contender) -> dict[str, Any]:
    return {name: tensor(contender, shape, dtype) for name, (dtype, shape) in FIELDS.items()}


def as_dataclass(contender: Contender) -> Any:
    return make_dataclass("Batch", annotations(contender).items())


def as_typed_dict(contender: Contender) -> Any:
    return TypedDict("Batch", annotations(contender))  # type: ignore[operator]


def as_named_tuple(contender: Contender) -> Any:
    return NamedTuple("Batch", annotations(contender).items())  # type: ignore[call-overload]


def as_model_output(contender: Contender) -> Any:
    from transformers.utils import ModelOutput

    fields = [(name, annotation, None) for name, annotation in annotations(contender).items()]
    return make_dataclass("Output", fields, bases=(ModelOutput,))


def passing(record: Any, contender: Contender) -> Overhead:
    if contender in ANNOTATING_PEERS:
        return passing_fields(contender)

    def bare(batch: object) -> None:
        pass

    bare.__annotations__["batch"] = batch_class = record(contender)
    return Overhead(
        "function(batch)",
        {"function": checked(contender, bare), "batch": batch_class(**VALUES)},
        bare={"function": bare},
        wrong={"batch": batch_class(**WRONG_VALUES)},
    )


def passing_fields(contender: Contender) -> Overhead:
    def bare(audio, audio_mask, audio_lengths, tokens, token_mask, token_lengths, speaker, weights):  # type: ignore[no-untyped-def]
        pass

    bare.__annotations__ = annotations(contender)
    return with_fields(checked(contender, bare), bare)


def returning(record: Any, contender: Contender) -> Overhead:
    """The record is the annotation, or in NeMo's spelling its fields are the output ports."""

    def forward(self: Any, batch: Any) -> Any:
        return batch

    in_tuple = contender.process == "peers"
    build = (lambda **fields: tuple(fields.values())) if in_tuple else record(contender)
    forward.__annotations__ = {"return": tuple[(*annotations(contender).values(),)] if in_tuple else build}
    right = {name: value.clone() for name, value in VALUES.items()}  # They are about to be tagged.
    wrong = right | {"weights": torch.zeros(4, 1)}
    return method_overhead(contender, forward, {"batch": build(**right)}, {"batch": build(**wrong)})


def constructing(contender: Contender) -> Overhead:
    return with_fields(checked(contender, as_dataclass(contender)), as_dataclass(contender))


def with_fields(function: object, bare: object) -> Overhead:
    return Overhead(
        f"function({', '.join(FIELDS)})",
        {"function": function, **VALUES},
        bare={"function": bare},
        wrong=WRONG_VALUES,
    )


TARGETS = [BeatsFastest(ours, ANNOTATING_PEERS, 100) for ours in (SPEC, JAXTYPING_ANNOTATIONS)]
TWENTY = [BeatsFastest(SPEC, ANNOTATING_PEERS)]

CASES = [
    Case("passing a dataclass of 8", partial(passing, as_dataclass), TARGETS),
    Case("passing a TypedDict of 8", partial(passing, as_typed_dict), TARGETS),
    Case("constructing a dataclass of 8", constructing, TARGETS),
    Case("passing a NamedTuple of 8", partial(passing, as_named_tuple), TWENTY),
    Case("returning a dataclass of 8", partial(returning, as_dataclass), TWENTY),
    Case(
        "returning a ModelOutput of 8",
        partial(returning, as_model_output),
        [*TWENTY, Cheaper(NATIVE, NEMO, 20)],
    ),
]
