import copy
import pickle
import threading

import pytest
import torch
from graph.typed_models import Decayed, Regressor, regression
from torch import nn
from torch.utils.checkpoint import checkpoint

import neuraltypes as nt
from neuraltypes import InputDesc, ModelDesc, ModelDescBase, NeuralTypeError, example_inputs, spec

ROW = InputDesc(torch.float32, (None, 4), "x")


def described(inputs, build_graph, base=ModelDesc, **members):
    return type("Net", (base,), {"inputs": lambda self: inputs, "build_graph": build_graph, **members})()


def penalty(layer):
    return 0.1 * layer.weight.square().sum()


def test_the_inputs_are_read_once():
    calls = []
    model = described(None, lambda self, x: x, ModelDescBase)
    model.inputs = lambda: calls.append(1) or [ROW]
    model(torch.zeros(2, 4))
    assert model.get_inputs_desc() is model.get_inputs_desc()
    assert (model.get_inputs_desc(), model.input_names, len(calls)) == ([ROW], ["x"], 1)


def test_named_specs_are_described_and_keep_their_names_and_meanings():
    ports = {"x": spec("B 4", nt.LogitsType), "y": spec("B", nt.LabelsType)}
    model = described(ports, lambda self, *tensors: tensors, ModelDescBase)
    assert model.get_inputs_desc() == [ROW, InputDesc(torch.int64, (None,), "y")]
    with pytest.raises(NeuralTypeError, match="'y' has B=3, but 'x' has B=2"):
        model(torch.zeros(2, 4), torch.zeros(3))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (ROW, TypeError, "must return a list of InputDesc or a dict"),
        (None, TypeError, "must return a list"),
        ([spec("B")], TypeError, "must return a list"),
        ({"x": [spec("B")]}, TypeError, "must return a list"),
        ([ROW, ROW], ValueError, "uses a name twice"),
        ({"a b": spec("B")}, ValueError, "a space"),
        ({"x": spec("B"), "y": spec("B")}, TypeError, r"build_graph cannot take the inputs \['x', 'y'\]"),
    ],
)
def test_bad_inputs_are_explained(inputs, error, message):
    with pytest.raises(error, match=message):
        described(inputs, lambda self, x: x).get_inputs_desc()


def test_a_fault_inside_inputs_is_not_hidden():
    model = described(None, lambda self, x: x)
    model.inputs = lambda: model.width
    with pytest.raises(RuntimeError, match="no attribute 'width'"):
        model(torch.zeros(2))


def test_a_call_takes_inputs_by_position_or_by_name():
    model, x, y = regression()
    assert model(x, y) == model(x, y=y) == model(y=y, x=x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x, y: model(x[:, :3], y), "input 'x' has size 3"),
        (lambda model, x, y: model(x, y=y.long()), "input 'y' has dtype int64"),
        (lambda model, x, y: model(x), "input 'y' is missing"),
        (lambda model, x, y: model(x, y, y), r"takes the inputs \['x', 'y'\], but got 3 by position"),
        (lambda model, x, y: model(x, y, z=y), "got 2 by position, 'z'"),
        (lambda model, x, y: model(x, y, x=x), "got 2 by position, 'x'"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call(*regression())


def test_an_input_with_a_default_is_needed_only_for_training():
    model, x, _ = regression()
    assert list(example_inputs(model)) == ["x", "y"]
    torch.testing.assert_close(model.export().module()(x), model.eval()(x))


def test_an_example_of_one_row_leaves_the_batch_free():
    model, x, _ = regression()
    torch.testing.assert_close(model.export(x[:1]).module()(x), model.eval()(x))


def test_inputs_with_any_name_are_exported():
    descs = [InputDesc(torch.float32, (None,), name) for name in ("in", "left-2", "x.y")]
    model = described(descs, lambda self, a, b, c: a - b + c, ModelDescBase)
    inputs = example_inputs(model, {"B": 9})
    torch.testing.assert_close(model.export().module()(*inputs.values()), model(*inputs.values()))


@pytest.mark.parametrize("result", [None, 1.0, torch.ones(1), torch.tensor(1), (torch.tensor(1.0),)], ids=str)
def test_in_training_anything_but_a_scalar_cost_is_refused(result):
    model = described([ROW], lambda self, x: result)
    with pytest.raises(ValueError, match=r"Net\.build_graph must return the cost"):
        model(torch.zeros(2, 4))
    assert model.eval()(torch.zeros(2, 4)) is result


def test_train_step_does_what_the_loop_by_hand_does():
    model, x, y = regression()
    layer = nn.Linear(4, 1)
    layer.load_state_dict(model.layer.state_dict())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.5)
    model.eval()
    for _ in range(3):
        optimizer.zero_grad()
        expected = (layer(x)[:, 0] - y).square().mean() + penalty(layer)
        expected.backward()
        optimizer.step()
        cost = model.train_step(x, y)
        assert cost == expected and not cost.requires_grad
    torch.testing.assert_close(model.layer.weight, layer.weight)


def test_an_optimizer_with_its_own_zero_grad_is_asked():
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            pass

    model, x, y = regression()
    model.optimizer = lambda: Keeping(model.parameters(), lr=0)
    model.train_step(x, y)
    once = model.layer.weight.grad.clone()
    model.train_step(x, y)
    torch.testing.assert_close(model.layer.weight.grad, 2 * once)


def test_an_optimizer_that_needs_a_closure_gets_one():
    model, x, y = regression()
    model.optimizer = lambda: torch.optim.LBFGS(model.parameters())
    assert model(x, y) == model.train_step(x, y) > model(x, y)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_the_optimizer_is_made_once_and_not_shared_by_copies(duplicate):
    model, x, y = regression()
    model.train_step(x, y)
    other = duplicate(model)
    assert model.get_optimizer() is model.get_optimizer() is not other.get_optimizer()
    assert other.get_optimizer().param_groups[0]["params"][0] is other.layer.weight
    assert other(x, y) == model(x, y)


@pytest.mark.parametrize(
    ("members", "error"),
    [({}, NotImplementedError), ({"optimizer": lambda self: torch.optim.SGD}, TypeError)],
)
def test_a_missing_or_wrong_optimizer_is_explained(members, error):
    with pytest.raises(error, match=r"optimizer\(\)"):
        described([ROW], lambda self, x: x.sum(), **members).train_step(torch.zeros(2, 4))


def test_terms_count_only_in_the_training_pass_that_added_them():
    model, x, y = regression()
    plain = model.eval()(x, y)
    assert plain == model.build_graph(x, y)
    with pytest.raises(RuntimeError):
        model.train()(x, y[:3])
    assert model(x, y) == model(x, y) == plain + penalty(model.layer)


def test_the_terms_of_a_nested_model_count_once():
    inner, x, y = regression()
    outer = described([ROW], lambda self, x: self.inner(x, y) + 0 * self.layer(x).sum())
    outer.inner, outer.layer = inner, Decayed(4, 1)
    torch.testing.assert_close(outer(x), inner(x, y) + penalty(outer.layer))


@pytest.mark.parametrize(("key", "total"), [(None, 2.0), ("weights", 1.0)])
def test_terms_with_one_key_count_once(key, total):
    def build_graph(self, x):
        for _ in range(2):
            self.add_regularization(torch.tensor(1.0), key)
        return x.sum()

    assert described([ROW], build_graph)(torch.zeros(2, 4)) == total


def test_a_term_must_be_a_scalar():
    with pytest.raises(ValueError, match=r"scalar tensor, not float32\[2\]"):
        ModelDesc.add_regularization(torch.ones(2))


def checkpointed(reentrant):
    def build_graph(self, x):
        hidden = checkpoint(self.layer, x, use_reentrant=reentrant).square().sum()
        torch.autograd.grad(hidden, x, retain_graph=True)  # This runs the layer again.
        return 0 * hidden

    model = described([ROW], build_graph)
    model.layer = Decayed(4, 1)
    return model, torch.ones(2, 4, requires_grad=True)


def test_a_term_inside_a_checkpoint_counts_once_and_has_its_gradient():
    model, x = checkpointed(reentrant=False)
    model(x).backward()
    torch.testing.assert_close(model.layer.weight.grad, 0.2 * model.layer.weight)


def test_a_term_that_would_lose_its_gradient_is_refused():
    model, x = checkpointed(reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(x)


def test_threads_keep_their_terms_apart():
    both_inside, costs = threading.Barrier(2, timeout=30), {}

    def build_graph(self, x):
        both_inside.wait()
        self.add_regularization(x[0, 0])
        both_inside.wait()
        return torch.tensor(0.0)

    model = described([ROW], build_graph)
    threads = [
        threading.Thread(target=lambda n=n: costs.update({n: model(torch.full((1, 4), n)).item()}))
        for n in (1.0, 2.0)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert costs == {1.0: 1.0, 2.0: 2.0}


def test_a_new_model_compiles_whole_with_its_terms_and_its_check(compiler):
    model, x, y = regression()
    compiled = compiler(model)
    assert compiled(x, y) == compiled(x, y) == model(x, y)
    assert len(compiler.graphs) == 1
    assert compiler(Regressor())(x, y) != compiled(x, y)
    with pytest.raises(NeuralTypeError, match="input 'x'"):
        compiled(x[:, :3], y)


def test_a_model_is_saved_and_restored(tmp_path):
    model, x, y = regression()
    model.train_step(x, y)
    model.save_to(tmp_path / "model.nemo")
    restored = Regressor.restore_from(tmp_path / "model.nemo")
    assert restored.train_step(x, y) == model(x, y)
