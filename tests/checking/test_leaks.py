"""However long a run is, the checker holds on to a bounded amount."""

import asyncio
import gc
import os
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from probes import tagged
from torch import Tensor, zeros

from neuraltypes import (
    AudioSignal,
    LogitsType,
    NeuralModule,
    NeuralType,
    NeuralTypeError,
    backend,
    spec,
    typecheck,
)

CALLS = 1_000_000 if backend() == "native" else 50_000


def growth(run):
    """How many more blocks Python holds, and bytes the process, after a second `run()`."""

    def usage():
        gc.collect()
        sys._clear_internal_caches()  # The cache of attributes holds thousands of names, by chance.
        statm = Path("/proc/self/statm")
        # A sanitizer keeps freed memory aside, and catches by itself what this reading is for.
        readable = statm.exists() and "ASAN_OPTIONS" not in os.environ
        return sys.getallocatedblocks(), int(statm.read_text().split()[1]) * 4096 if readable else 0

    run()
    before = usage()
    run()
    return [after - first for first, after in zip(before, usage(), strict=True)]


class Resampler(NeuralModule):
    rate, width = 8000, 3

    @property
    def input_types(self):
        return {"x": [spec("*batch {self.width}", AudioSignal(self.rate), dtype="float")], "y": NeuralType()}

    @property
    def output_types(self):
        return {"y": spec("*batch _", LogitsType)}

    @typecheck
    def forward(self, x, *, y):
        return y


def test_a_million_calls_leave_memory_and_reference_counts_flat():
    module, wrong, result = Resampler(), zeros(9, 9), zeros(2, 5)
    good = [tagged(NeuralType("BT", AudioSignal()), 2, 3)]

    def run():
        for _ in range(CALLS // 200):
            for _ in range(98):
                module.forward(good, y=result)
            for x, y in ([wrong], result), (good, wrong):
                with pytest.raises(NeuralTypeError):
                    module.forward(x, y=y)

    for _ in range(3):  # The declarations are learnt at the second call.
        module.forward(good, y=result)
    with pytest.raises(NeuralTypeError):
        module.forward([wrong], y=result)
    watched = [module, good, good[0], wrong, result, good[0].neural_type, result.neural_type, Resampler]
    gc.collect()
    counts = [sys.getrefcount(value) for value in watched]
    blocks, resident = growth(run)
    assert blocks < 200
    assert resident < 4_000_000
    assert [sys.getrefcount(value) for value in watched] == counts


def test_a_new_sample_rate_on_every_call_takes_bounded_memory():
    module, x, result = Resampler(), [zeros(2, 3)], zeros(2, 5)
    types = []
    for module.rate in range(15_000):
        module.forward(x, y=result)
        types.append(weakref.ref(module.input_types["x"][0]))
    gc.collect()
    assert sum(alive() is not None for alive in types) < 7000


def typed_class():
    @dataclass
    class Batch:
        x: Annotated[Tensor, spec("n")]

    class Model(NeuralModule):
        @property
        def output_types(self):
            return {"y": NeuralType("B", LogitsType())}

        @typecheck
        def forward(self, batch: Batch):
            assert isinstance(self, Model)  # Ties the function to its class.
            return batch.x + 1

    model = Model()
    Batch.owner = model
    model(Batch(zeros(2)))
    with pytest.raises(NeuralTypeError):
        model(Batch(zeros(2, 2)))
    return model, Model, Batch, Model.forward


def test_classes_and_modules_that_are_dropped_are_collected():
    dropped = [weakref.ref(part) for _ in range(50) for part in typed_class()]
    gc.collect()
    assert [part() for part in dropped if part() is not None] == []


@pytest.mark.parametrize("ending", ["abandoned", "finished", "rejected", "closed"])
def test_a_coroutine_lets_go_of_its_arguments_however_it_ends(ending):
    class Server:
        @typecheck
        async def serve(self, x: Annotated[Tensor, spec("n")], *, size) -> Annotated[Tensor, spec("n")]:
            await asyncio.sleep(0)
            return zeros(size)

    server, x = Server(), zeros(2)
    server.request = server.serve(x, size=3 if ending == "rejected" else 2)
    server.request.send(None)
    if ending == "closed":
        server.request.close()
    elif ending != "abandoned":
        with pytest.raises(NeuralTypeError if ending == "rejected" else StopIteration):
            server.request.send(None)
    dropped = [weakref.ref(part) for part in (Server, server, x)]
    del Server, server, x
    gc.collect()
    assert [part() for part in dropped] == [None] * 3


@pytest.mark.parametrize("annotation", [Annotated[Tensor, spec("n")], "Annotated[Tensor, spec('n')]"])
def test_decorating_and_calling_leave_no_cycle_that_holds_the_callers_variables(annotation):
    def step():
        @typecheck
        def double(x: annotation):
            return 2 * x

        activations = zeros(2)
        double(activations)
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


def test_subclasses_that_share_a_checked_method_are_collected():
    def subclass():
        cls = type("Sub", (Resampler,), {"output_types": property(lambda self: {"y": NeuralType()})})
        cls()([zeros(2, 3)], y=zeros(2))
        return weakref.ref(cls)

    dropped = [subclass() for _ in range(50)]
    gc.collect()
    assert [cls() for cls in dropped if cls() is not None] == []


def test_element_classes_that_are_dropped_are_collected_once_the_tables_have_turned_over():
    def use(rate):
        element = type("Meaning", (AudioSignal,), {})
        Resampler()([tagged(NeuralType("BT", element(8000)), 2, 3)], y=zeros(2, rate % 3))
        return weakref.ref(element)

    dropped = [use(rate) for rate in range(10_000)]
    for _ in range(2):  # The interning table lets go of a class only after its instances have gone.
        gc.collect()
    assert not any(element() for element in dropped[:500])
