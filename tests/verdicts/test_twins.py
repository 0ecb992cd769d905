"""The C++ walk and the Python walk agree, and ordinary calls need only the first."""

import asyncio
import collections
import sys
from collections.abc import Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from functools import partial
from typing import Annotated, NamedTuple, Optional, TypedDict, Union

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Float
from probes import annotated, returning, tagged, taking
from torch import Tensor, nn, zeros

from neuraltypes import (
    AudioSignal,
    LogitsType,
    MelSpectrogramType,
    NeuralModule,
    NeuralType,
    NeuralTypeError,
    SpectrogramType,
    backend,
    spec,
    typecheck,
)
from neuraltypes.checking import calls
from neuraltypes.checking.checksums import FIRST_CALLS
from neuraltypes.checking.site import SITE
from neuraltypes.checking.tags import KEY
from neuraltypes.checking.walk import Walk

native_only = pytest.mark.skipif(backend() != "native", reason="is about the C++ walk")


@contextmanager
def python_walks():
    """Gives a list that gets an item for each Python walk inside the block."""
    walks, before = [], sys.getprofile()
    sys.setprofile(lambda frame, *_: frame.f_code is Walk.__init__.__code__ and walks.append(None))
    try:
        yield walks
    finally:
        sys.setprofile(before)


class Subclass(Tensor):
    pass


ELEMENTS = [None, None, SpectrogramType(), MelSpectrogramType(), AudioSignal(), AudioSignal(8000)]
AXES = ["B", "B", "T", "T", "n", "#n", "#B", "_", "2", "B+1", "2*T//2", "T%3", "B**2/B", "{k}", "min(B,T)"]
RUNS = ["...", "*v", "*v", "*#v", "*#v"]
ARRAYS = [zeros] * 6 + [
    lambda shape: zeros(shape, dtype=torch.int64),
    lambda shape: nn.Parameter(zeros(shape)),
    lambda shape: zeros(shape).as_subclass(Subclass),
    lambda shape: zeros(shape, device="meta"),
    np.zeros,
]


class Maker:
    """Draws a declaration together with a way to build a value that fits it, more often than not."""

    def __init__(self, random):
        self.random = random
        self.sizes = {name: random.choice([1, 2, 3]) for name in ("B", "T", "n", "k")}
        self.run = random.choices([1, 2, 3], k=random.randrange(3))

    def strays(self):
        return self.random.random() < 0.04

    def array(self, shape, declared):
        random = self.random
        if self.strays():
            return random.choice([lambda: None, lambda: 3, lambda: [zeros(2)], lambda: zeros([*shape, 2])])
        create = random.choice(ARRAYS)
        tag = random.choice([None, None, declared, declared, self.loose()[0]])
        stale = random.random() < 0.2

        def build():
            array = create(shape)
            if tag is not None and isinstance(array, Tensor):
                array.neural_type = tag
                if stale:
                    torch.autograd.graph.increment_version(array)
            return array

        return build

    def loose(self):
        axes = self.random.choice([None, "", "B", "BT", "TB", "BS", ("B", "any")])
        declared = NeuralType(axes, self.random.choice(ELEMENTS), optional=self.random.random() < 0.2)
        return declared, [1 if axis == "S" else 2 for axis in axes or ()]

    def strict(self):
        random = self.random
        words = random.choices(AXES, k=random.randrange(4))
        if random.random() < 0.3:
            words.insert(random.randint(0, len(words)), random.choice(RUNS))
        shape = [size for word in words for size in self.fitting(word)]
        dtype, optional = random.choice([None, "float"]), random.random() < 0.2
        return spec(" ".join(words), random.choice(ELEMENTS), dtype=dtype, optional=optional), shape

    def fitting(self, word):
        whole = self.run if word in RUNS else [int(eval(word.strip("#{}"), {"_": 2, **self.sizes}))]
        if "#" in word:
            whole = [self.random.choice([size, 1]) for size in whole[self.random.randint(0, "*" in word) :]]
        return [size + self.strays() for size in whole]

    def port(self):
        declared, shape = self.random.choice([self.loose, self.strict])()
        build = self.array(shape, declared)
        for _ in range(self.random.choice([0, 0, 0, 1, 2])):
            declared, build = [declared], self.repeat(build, self.random.choice([list, tuple]))
        return declared, build

    def repeat(self, build, collect):
        count = self.random.randrange(3)
        return lambda: collect([build() for _ in range(count)])

    def annotation(self, depth=0):
        random = self.random
        if depth > 2 or random.random() < 0.45:
            declared, shape = self.strict()
            return Annotated[Tensor, declared], self.array(shape, declared)
        (first, a), (second, b) = self.annotation(depth + 1), self.annotation(depth + 1)
        fields = [("a", first), ("b", second)]
        record, named = make_dataclass("Record", fields), NamedTuple("Named", fields)
        annotation, build = random.choice(
            [
                (list[first], self.repeat(a, list)),
                (Sequence[first], self.repeat(a, collections.deque)),
                (dict[int, first], self.repeat(a, lambda items: dict(enumerate(items)))),
                (Mapping[str, first], lambda: collections.OrderedDict(a=a())),
                (tuple[first, second], lambda: (a(), b())),
                (Optional[first], random.choice([a, lambda: None])),
                (Union[first, second], random.choice([a, b])),
                (Union[first, int], random.choice([a, lambda: 3])),
                (record, lambda: record(a(), b())),
                (named, lambda: named(a(), b())),
                (TypedDict("Typed", dict(fields)), lambda: {"a": a(), "b": b()}),
            ]
        )
        return annotation, a if self.strays() else build

    def function(self):
        """Return a checked function, and a way to build its arguments. It returns the one in `box`."""

        def function(binder, x, y, *, k, box):
            return box(x)

        binder = spec("B T n"), lambda: zeros([self.sizes[name] for name in "BTn"])
        if self.random.random() < 0.5:
            declared, (x, y, first) = zip(*[self.annotation() for _ in range(3)], strict=True)
            names, options, result = ["x", "y", "return"], {}, first
            function.__annotations__ = dict(zip(names, declared, strict=True))
            function.__annotations__["binder"] = Annotated[Tensor, binder[0]]
        else:
            declared, (x, y, first, second) = zip(*[self.port() for _ in range(4)], strict=True)
            options = {
                "input_types": {"binder": binder[0], "x": declared[0], "y": declared[1]},
                "output_types": {"a": declared[2], "b": declared[3]},
            }
            forms = [lambda: (first(), second()), lambda: {"b": second(), "a": first()}]
            result = self.random.choice([*forms * 3, first, lambda: (first(),) * 2])
        box = (lambda x: x) if self.random.random() < 0.1 else lambda x: result()
        keywords = {"k": self.sizes["k"], "box": box}
        return typecheck(**options)(function), lambda: ((binder[1](), x(), y()), keywords)


def tags_in(value):
    if isinstance(value, Tensor):
        tag = vars(value).get(KEY)
        return tag and (tag.neural_type, tag.stamp, tag.counts)
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tags_in(item) for item in value] if isinstance(value, Sequence) else None


def by_the_python_walk(site, *args, **kwargs):
    walk = Walk(site.plan(None), args, kwargs)
    if fault := walk.check_inputs():
        raise site.error(fault, walk, "input")
    result = site.function(*args, **kwargs)
    if fault := walk.check_outputs(result):
        raise site.error(fault, walk, "output")
    return result


def outcome(function, build):
    args, kwargs = build()
    try:
        return "passed", tags_in([function(*args, **kwargs), args])
    except NeuralTypeError as error:
        return str(error), tags_in(args)


@native_only
def test_both_walks_give_the_same_verdicts_and_tags():
    verdicts = collections.Counter()

    @settings(max_examples=1500, derandomize=True, deadline=None, database=None)
    @given(st.randoms(use_true_random=True))
    def agree(random):
        checked, build = Maker(random).function()
        reference = outcome(partial(by_the_python_walk, getattr(checked, SITE)), build)
        for _ in range(2):  # The second call runs on what the first remembered.
            with python_walks() as walks:
                assert outcome(checked, build) == reference
        verdicts["failed" if reference[0] != "passed" else "left to Python" if walks else "passed"] += 1

    agree()
    assert min(verdicts["passed"], verdicts["failed"]) > verdicts.total() / 5
    # Were the C++ walk to leave valid calls to Python, the outcomes would agree for no good reason. It leaves
    # only a value that fits two arms of a union, and the first calls that return NumPy's memory.
    assert verdicts["left to Python"] < verdicts["passed"] / 10


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_plain_calls_which_have_a_shortcut_get_the_verdicts_and_tags_of_the_python_walk(random):
    maker = Maker(random)
    declared, shapes = zip(*[maker.loose() for _ in range(4)], strict=True)
    x, y, first, second = map(maker.array, shapes, declared)
    result = random.choice([lambda x: (first(), second()), lambda x: (x, second()), lambda x: (first(),) * 2])
    ports = dict(zip("xy", declared[:2], strict=True)), dict(zip("ab", declared[2:], strict=True))
    checked = typecheck(*ports)(lambda x, y=None: result(x))

    def build():
        return (x(), y()), {}

    assert outcome(checked, build) == outcome(partial(by_the_python_walk, getattr(checked, SITE)), build)


def test_a_plain_call_without_the_extension_needs_no_walk(monkeypatch):
    declared = NeuralType("BT", AudioSignal())
    checked = typecheck({"x": declared}, {"y": declared})(lambda x: x + 1)
    call = calls.python_call(getattr(checked, SITE))
    monkeypatch.setattr(Walk, "__init__", None)
    assert call(call(torch.zeros(2, 3))).neural_type is declared
    with pytest.raises(TypeError, match="not callable"):  # Any other call does need one.
        call(torch.zeros(2))


Rows = Annotated[Tensor, spec("B *rest", dtype="float")]


@dataclass
class Batch:
    rows: Rows
    more: dict[str, Rows | None]


class Encoder(NeuralModule):
    rate, width = 8000, np.int64(3)

    @property
    def input_types(self):
        return {"x": NeuralType("BT", AudioSignal(self.rate))}

    @property
    def output_types(self):
        return {"y": spec("B {self.width}", LogitsType)}

    @typecheck()
    def forward(self, x):
        return x + 1


def in_mode(mode):
    with mode:
        return Encoder()(tagged(NeuralType("BT", AudioSignal(8000)), 2, 3))


@typecheck
async def later(x: Rows, *, y: Rows) -> Rows:
    await asyncio.sleep(0)
    return x + y


ORDINARY_CALLS = {
    "coroutine": lambda: asyncio.run(later(zeros(2), y=zeros(2))),
    "module": lambda: Encoder()(x=zeros(2, 3)),
    "subtype": lambda: taking(NeuralType("B", SpectrogramType()))(
        tagged(NeuralType("B", MelSpectrogramType()))
    ),
    "device context": lambda: in_mode(torch.device("meta")),
    "autocast": lambda: in_mode(torch.autocast("cpu")),
    "vmap": lambda: torch.vmap(Encoder())(zeros(4, 2, 3)),
    "sparse": lambda: taking(spec("B T"))(zeros(2, 3).to_sparse()),
    "record": lambda: annotated(Batch)(Batch(zeros(2, 3), {"a": zeros(2, 3), "b": None})),
    "jaxtyping": lambda: annotated(Float[Tensor, "n"], Float[np.ndarray, "n"])(zeros(2), np.zeros(2)),
    "non-tensors": lambda: taking([NeuralType("B")])(["text", 1, None, object()]),
    "many outputs": lambda: returning([zeros(2) for _ in range(99)], {"y": [NeuralType("B")]})(),
    "dataclass output": lambda: returning(Batch(zeros(2), {}), {"rows": spec("B")})(),
}


@native_only
@pytest.mark.parametrize("call", ORDINARY_CALLS.values(), ids=ORDINARY_CALLS)
def test_a_valid_call_never_enters_the_python_walk(call):
    with python_walks() as walks:
        call()
    assert not walks


@native_only
def test_only_the_first_calls_in_inference_mode_enter_the_python_walk():
    for _ in range(FIRST_CALLS):
        in_mode(torch.inference_mode())
    with python_walks() as walks:
        in_mode(torch.inference_mode())
    assert not walks
