import gc
import json
import pickle
import queue
import runpy
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import pytest
import torch
from graph.flow.llama import VOCABULARY, Llama
from graph.flow.wiring import Sink, Source, Wired, through
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from neuraltypes import LogitsType, LogprobsType, NeuralType, NeuralTypeError, spec, trace, typecheck

LOGITS, LOGPROBS = spec("B T V", LogitsType), spec("B T V", LogprobsType)
DEMO = runpy.run_path(str(Path(__file__).parents[3] / "examples/train_characters.py"))


def miswired(wiring=lambda m, x: m.sink(m.source(x) / 2), **more):
    return Wired(wiring, source=Source(LOGITS), sink=Sink(LOGPROBS), **more)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_demo_is_sound_until_it_loses_its_log_softmax(device):
    def wiring(model, characters):
        return DEMO["negative_log_likelihood"](model.net(characters[:, :-1]).float()[:], characters[:, 1:])

    with torch.device(device):
        net = nn.Sequential(DEMO["CharacterTransformer"](27), DEMO["LogSoftmax"]())
    assert trace(net).coverage == {"meaning": 6, "shape": 2, "nothing": 2}
    assert trace(net).ok
    model, characters = Wired(wiring, net=net), torch.randint(27, (2, 6))
    assert trace(model, characters).ok
    del net[-1]
    assert [each.producer for each in trace(model, characters).violations] == ["net.0"]


def test_each_connection_says_how_far_it_was_checked():
    def wiring(model, x):
        logits = model.source(x)
        return model.near(logits.double() / 2) + model.far(model.linear(logits))

    model = Wired(wiring, source=Source(LOGITS), linear=nn.Linear(5, 5), near=Sink(LOGITS), far=Sink(LOGITS))
    result = trace(model, torch.rand(2, 3, 5))
    assert [(c.producer, c.operations, c.consumer, c.checked) for c in result.connections] == [
        ("Wired", (), "source", "nothing"),
        ("source", ("double", "div"), "near", "meaning"),
        ("source", (), "linear", "nothing"),
        ("linear", (), "far", "shape"),
        ("near", (), "add", "nothing"),
        ("far", (), "add", "nothing"),
        ("add", (), "Wired", "nothing"),
    ]


def test_the_ports_of_the_model_itself_count_as_connections():
    assert trace(Sink(LOGITS)).coverage == {"meaning": 0, "shape": 1, "nothing": 1}


def test_the_order_of_axes_is_checked_at_nine_in_ten_connections_of_a_transformer():
    result = trace(Llama(depth=4).loss, torch.randint(VOCABULARY, (3, 7)))
    assert result.ok
    assert result.order_coverage >= 0.9


def test_batch_and_time_are_told_apart_at_any_module_of_a_transformer_though_their_sizes_are_equal():
    model, tokens = Llama(), torch.randint(VOCABULARY, (6, 6))
    missed = []
    for name, module in model.named_modules():
        if module is not model and name != "blocks":
            with module.register_forward_pre_hook(lambda _, args: (args[0].transpose(0, 1), *args[1:])):
                missed += [name] * trace(model.loss, tokens).ok
    assert missed == []


def test_a_plain_function_takes_the_types_that_it_is_given():
    def pooled(x):
        return x.softmax(0).sum(1)

    assert trace(pooled, torch.rand(2, 3, 5)).ok
    [violation] = trace(pooled, torch.rand(2, 3, 5), input_types={"x": LOGITS}).violations
    assert violation.problem == "is normalised over its batch axis, which mixes the samples"


def test_a_nest_with_a_billion_paths_is_refused_at_once():
    def wiring(model, x):
        for _ in range(30):
            x = [x, x]
        model.sink(x)

    [violation] = trace(Wired(wiring, sink=Sink(NeuralType())), torch.ones(1)).violations
    assert "past the limit" in violation.problem


def test_a_residual_stream_has_connections_in_proportion_to_its_depth():
    def wiring(model, x):
        for block in model.blocks:
            x = x + block(x.tanh())
        return x

    model = Wired(wiring, blocks=nn.ModuleList(Source(LOGITS) for _ in range(100)))
    assert len(trace(model, torch.rand(2, 3, 5)).connections) == 301


def test_a_long_chain_of_operations_is_followed_and_shown_in_short():
    def operation(x):
        for _ in range(5000):
            x = x * 1
        return x

    [violation] = through(LOGITS, operation, LOGPROBS).violations
    assert len(violation.operations) == 5000
    assert len(str(violation)) < 500


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_the_inputs_and_the_random_state_are_left_as_they_were(fails):
    def wiring(model, x):
        model.source(model.drop(model.norm(x.mul_(2))))
        model.steps = 1
        assert not fails

    model, x = miswired(wiring, norm=nn.BatchNorm1d(3), drop=nn.Dropout()), torch.ones(2, 3, 5)
    state, random = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    with pytest.raises(AssertionError) if fails else nullcontext():
        trace(model, x)
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(x, torch.ones(2, 3, 5))
    assert not hasattr(x, "neural_type") and not hasattr(model, "steps")
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(NeuralTypeError):
        model.sink(model.source(x))


def test_an_error_that_follows_a_violation_ends_the_trace():
    model = miswired(lambda m, x: m.sink(m.source(x).transpose(0, 1)) + m.linear(x), linear=nn.Linear(9, 9))
    result = trace(model, torch.rand(2, 3, 5))
    assert len(result.violations) == 1
    assert isinstance(result.error, RuntimeError)
    assert f"The pass ended with RuntimeError: {str(result.error)[:30]}" in str(result)


@pytest.mark.parametrize("has_a_violation", [True, False])
def test_a_violation_that_stops_the_model_on_generated_inputs_is_reported(has_a_violation):
    def wiring(model, x):
        return model.linear(model.sink(x.clone().transpose(0, 1) if has_a_violation else x))

    class Model(Wired):
        @typecheck
        def forward(self, x: Annotated[Tensor, LOGITS]):
            return self.wiring(self, x)

    model = Model(wiring, sink=Sink(LOGITS), linear=nn.Linear(5, 5))
    if has_a_violation:
        assert [each.hint for each in trace(model).violations] == ["x.transpose(0, 1)"]
    else:
        with pytest.raises(ValueError, match="fails on the guessed sizes"):
            trace(model)


def test_a_model_may_catch_an_error_of_its_parts():
    def wiring(model, x):
        for part in model.linear, typecheck({"x": LOGITS})(lambda x: 1 / 0):
            with pytest.raises((RuntimeError, ZeroDivisionError)):
                part(x)
        return model.sink(model.source(x) / 2)

    result = trace(miswired(wiring, linear=nn.Linear(9, 9)), torch.rand(2, 3, 5))
    assert (len(result.violations), result.error, result.connections[-1].consumer) == (1, None, "Wired")


def test_any_method_can_be_traced_and_any_checked_method_is_seen():
    class Model(nn.Module):
        @typecheck
        def score(self, x: Annotated[Tensor, spec("B T V")]) -> Annotated[Tensor, LOGITS]:
            return x + 1

        @staticmethod
        @typecheck
        def loss(logprobs: Annotated[Tensor, LOGPROBS]):
            return logprobs.mean()

        def training_step(self, batch):
            return self.loss(self.score(batch["x"]).double())

    [violation] = trace(Model().training_step, ({"x": torch.rand(2, 3, 5)},)).violations
    assert (violation.producer, violation.consumer) == ("Model.score", "Model.loss")
    assert trace(Model().score).ok


def test_compiled_checkpointed_and_scripted_parts_do_not_hide_a_fault():
    def wiring(model, x):
        return model.compiled(checkpoint(model.source, model.scripted(x), use_reentrant=False) / 2)

    compiled = torch.compile(Sink(LOGPROBS), backend="eager")
    model = miswired(wiring, compiled=compiled, scripted=torch.jit.script(nn.Sequential(nn.Linear(5, 5))))
    [violation] = trace(torch.compile(model, backend="eager"), torch.rand(2, 3, 5)).violations
    assert (violation.producer, violation.consumer) == ("source", "compiled")


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval(), (torch.rand(2, 3, 8), torch.rand(2, 4, 8))),
        (nn.LSTM(4, 4), nn.utils.rnn.pack_sequence([torch.rand(3, 4), torch.rand(2, 4)])),
        (nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), torch.rand(2, 4)),
        (Wired(lambda _, x: torch.vmap(lambda row: row.softmax(0)[1:].mean())(x)), torch.rand(2, 4)),
        (Wired(lambda _, x: x.to_sparse().t().to_dense().numpy().sum()), torch.rand(2, 4)),
        (Wired(lambda _, x: torch.nested.as_nested_tensor([x, x[1:]]).softmax(-1)[0]), torch.rand(2, 4)),
        (Wired(lambda _, x: torch.autograd.grad(x.requires_grad_().square().sum(), x)), torch.rand(2, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_models_without_types_run_and_raise_no_alarm(model, inputs):
    result = trace(model, inputs)
    assert result.ok
    assert result.coverage["meaning"] == result.coverage["shape"] == 0


def test_other_threads_are_checked_as_usual_and_not_traced():
    raised = queue.SimpleQueue()  # A list would be copied with the model's state.

    def elsewhere(model, x):
        with pytest.raises(NeuralTypeError) as error:
            model.sink(model.source(model.linear(x)))
        raised.put(error)

    def wiring(model, x):
        thread = threading.Thread(target=elsewhere, args=(model, x))
        thread.start()
        thread.join()

    result = trace(miswired(wiring, linear=nn.Linear(5, 5)), torch.rand(2, 3, 5))
    assert (raised.qsize(), result.connections, result.violations) == (1, (), ())


def test_data_parallelism_is_left_out():
    [violation] = trace(nn.DataParallel(miswired()), torch.rand(2, 3, 5)).violations
    assert violation.consumer == "sink"


def test_no_tensor_is_kept_alive():
    def wiring(model, x):
        logits = weakref.ref(model.source(x).clone())
        gc.collect()
        assert logits() is None
        return model.source(x)

    assert trace(miswired(wiring), torch.rand(2, 3, 5)).error is None


def test_a_trace_converts_to_json_and_pickles():
    result = trace(miswired(), torch.rand(2, 3, 5))
    data = json.loads(json.dumps(result.to_dict()))
    assert (data["ok"], data["error"], data["coverage"]["meaning"]) == (False, None, 1)
    assert data["violations"][0]["operations"] == ["div"]
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_what_cannot_be_traced_is_refused():
    with pytest.raises(TypeError, match="a module, a method or a function"):
        trace("model", torch.ones(1))
    with typecheck.disable_checks(), pytest.raises(RuntimeError, match="checks are switched off"):
        trace(miswired(), torch.rand(2, 3, 5))
