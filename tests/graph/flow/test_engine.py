"""The engine as `watch` drives it: it starts anywhere, raises at a port, and leaves nothing behind."""

import gc
import sys
import weakref
from contextlib import contextmanager
from typing import Annotated

import pytest
import torch
from graph.flow.llama import VOCABULARY, Llama
from graph.flow.wiring import Sink, Source
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack

from neuraltypes import (
    AudioSignal,
    LengthsType,
    LogitsType,
    LogprobsType,
    NeuralTypeError,
    ProbsType,
    spec,
    typecheck,
)
from neuraltypes.graph.flow.engine import Engine

pytestmark = pytest.mark.usefixtures("strictly")
Lengths = Annotated[Tensor, spec("B", LengthsType)]


@contextmanager
def running(**options):
    found = []
    engine = Engine(found.append, **options)
    engine.start()
    try:
        yield found
    finally:
        engine.stop()


def miswired():
    return Sink(spec("N V", LogprobsType))(
        Source(spec("B T V", LogitsType))(torch.rand(2, 3, 5)).half().view(-1, 5)
    )


def test_a_violated_port_raises_with_the_producer_and_the_operations_between():
    with running(), pytest.raises(NeuralTypeError) as raised:
        miswired()
    assert (raised.value.function, raised.value.port) == ("Sink.forward", "x")
    assert "from      Source.forward, output 'out'\n  through   half, view\n" in str(raised.value)


@pytest.mark.parametrize(
    ("options", "rules"), [({"raises": False}, ["meaning"]), ({"ignores": lambda finding: True}, [])]
)
def test_a_violated_port_can_be_reported_or_ignored(options, rules):
    with running(**options) as found:
        miswired()
    assert [finding.rule for finding in found] == rules


def test_a_sample_rate_survives_the_removal_of_the_mean():
    source, sink = Source(spec("B T", AudioSignal(8000))), Sink(spec("B T", AudioSignal(16000)))
    with running(), pytest.raises(NeuralTypeError, match="through   sub, div"):
        audio = source(torch.rand(2, 9))
        sink((audio - audio.mean(1, keepdim=True)) / audio.std())


def test_a_sound_transformer_gives_the_same_loss_and_gradients():
    def step():
        torch.manual_seed(0)
        model = Llama()
        (loss := model.loss(torch.randint(VOCABULARY, (4, 4)))).backward()
        return [loss, *(each.grad for each in model.parameters()), torch.get_rng_state()]

    with running() as found:
        watched = step()
    assert found == []
    assert all(map(torch.equal, watched, step()))


def test_it_may_start_and_stop_inside_checked_calls_and_other_modes():
    engine = Engine(pytest.fail)

    @typecheck
    def does(x: Annotated[Tensor, spec("B")], action) -> Annotated[Tensor, spec("B")]:
        action()
        return x + 1

    with BaseTorchFunctionMode():
        x = does(torch.zeros(2), engine.start)
    with torch.device("cpu"):
        x = does(x, engine.stop)
    assert x.tolist() == [2, 2]
    assert _get_current_function_mode_stack() == []
    assert not any(map(sys.monitoring.get_events, range(6)))


def test_no_tensor_is_kept_alive_even_under_a_suspicion():
    gc.disable()
    try:
        with running():
            scores = nn.Linear(3, 1)(torch.rand(4, 3)).detach()
            grown = scores - torch.rand(4)
            references = weakref.ref(scores), weakref.ref(grown)
            del scores, grown
            assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_weights_gradients_and_buffers_can_be_swapped_while_it_runs(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    with running():
        model(torch.rand(4, 3)).sum().backward()
        model.double().load_state_dict({key: value.clone() for key, value in model.state_dict().items()})
    assert model[0].weight.dtype == torch.float64


def test_a_module_may_compute_before_it_is_initialised():
    class Early(nn.Module):
        @typecheck
        def __init__(self, table: Annotated[Tensor, spec("N D")]):
            noise = self.drawn(table)
            super().__init__()
            self.table = noise

        def drawn(self, table):
            return torch.rand_like(table)

    with running() as found:
        assert Early(torch.zeros(2, 3)).table.shape == (2, 3)
    assert found == []


@typecheck
def halved(
    x: Annotated[Tensor, spec("B T")], lengths: Lengths, divisor
) -> tuple[Annotated[Tensor, spec("B T//2")], Lengths]:
    return x[:, ::2], lengths // divisor


@typecheck
def stretched(x: Annotated[Tensor, spec("B T")], target_lengths: Lengths):
    return x


@typecheck
def aligned(scores, targets: Annotated[Tensor, spec("B T")], input_lengths: Lengths, target_lengths: Lengths):
    return scores


def holding(meaning, values):
    return lambda: Sink(spec("B V", meaning))(values())


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (
            lambda: halved(torch.rand(2, 8), torch.tensor([8, 6]), 1),
            "output 'return[1]' goes past the time axis",
        ),
        (
            lambda: halved(torch.rand(2, 8), torch.tensor([9, 6]), 2),
            "input 'lengths' goes past the time axis",
        ),
        (holding(ProbsType, lambda: torch.rand(2, 5) + 1), "is declared to hold probabilities"),
        (holding(LogprobsType, lambda: torch.rand(2, 5) + 1), "is declared to hold log-probabilities"),
        (lambda: halved(torch.rand(2, 8), torch.tensor([8, 6]), 2), None),
        (lambda: aligned(None, torch.rand(1, 3), torch.tensor([30]), torch.tensor([3])), None),
        (lambda: stretched(torch.rand(2, 8), torch.tensor([30, 20])), None),
        (holding(ProbsType, lambda: torch.ones(2, 5).bfloat16() + 2**-7), None),
        (holding(ProbsType, lambda: nn.functional.dropout(torch.ones(2, 5).sigmoid())), None),
    ],
)
def test_values_are_compared_with_their_declared_meaning(program, problem):
    with running() as found:
        program()
    assert [problem in each.problem for each in found] == ([True] if problem else []), found


def pooling(pool):
    @typecheck
    def pooled(x: Annotated[Tensor, spec("B T D")]) -> Annotated[Tensor, spec("B D")]:
        return pool(x.tanh())

    return lambda: pooled(torch.rand(6, 6, 3))


def audio(rate):
    return Source(spec("B T", AudioSignal(rate)))(torch.rand(2, 9))


def ctc(order):
    scores = Source(spec("B T V", LogprobsType))(torch.rand(6, 6, 5)).permute(order)
    return nn.functional.ctc_loss(scores, torch.randint(1, 5, (6, 2)), [6] * 6, [2] * 6)


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (pooling(lambda x: x.mean(0)), "has the time axis in the place of the batch"),
        (pooling(lambda x: x[-1]), "has the time axis in the place of the batch"),
        (lambda: torch.cat([audio(8000), audio(16000)]), "mixes AudioSignal(freq=8000) with"),
        (lambda: ctc((0, 1, 2)), "has its batch axis where the layer takes the frames"),
        (pooling(lambda x: x.mean(1)), None),
        (lambda: audio(8000) + audio(8000) - audio(16000).mean(1, keepdim=True), None),
        (lambda: ctc((1, 0, 2)), None),
    ],
)
def test_declarations_show_bugs_that_equal_sizes_hide(program, problem):
    with running(raises=False) as found:
        program()
    assert [problem in each.problem for each in found] == ([True] if problem else []), found
