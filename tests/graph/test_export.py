import copy
import dataclasses
import sys
import warnings
from typing import NamedTuple

import onnx
import pytest
import torch
from graph.typed_models import T, declaring, lenet
from jaxtyping import Float
from onnx_files import run_onnx
from torch import Tensor, nn

import neuraltypes as nt
from neuraltypes import (
    NeuralModule,
    NeuralType,
    NeuralTypeError,
    example_inputs,
    export,
    export_onnx,
    typecheck,
)


def input_shapes(program):
    """Each size as a number or as the text of its symbol."""
    values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    return [
        tuple(size if type(size) is int else str(size) for size in values[name].shape)
        for name in program.graph_signature.user_inputs
    ]


class Encoder(NeuralModule):
    def __init__(self):
        super().__init__()
        self.conv, self.dropout = nn.Conv1d(80, 8, 3, stride=2, padding=1), nn.Dropout()

    @property
    def input_types(self):
        return {
            "signal": NeuralType(("B", "D", "T"), nt.SpectrogramType()),
            "length": NeuralType(("B",), nt.LengthsType()),
        }

    @property
    def output_types(self):
        return {"encoded": NeuralType(("B", "D", "T")), "length": NeuralType(("B",), nt.LengthsType())}

    @typecheck()
    def forward(self, signal, length):
        return self.dropout(self.conv(signal)), (length + 1) // 2


@pytest.fixture(scope="module")
def encoder():
    model = Encoder()
    return model, export(model)


def test_free_sizes_are_dynamic_and_those_that_the_weights_fix_are_static(encoder):
    (batch, width, time), lengths = input_shapes(encoder[1])
    assert width == 80 and lengths == (batch,) and batch != time
    assert isinstance(batch, str) and isinstance(time, str)


@pytest.mark.parametrize("sizes", [{"B": 1, "T": 50}, {"B": 7, "T": 33}])
def test_the_program_computes_the_model_in_evaluation_mode_at_other_sizes(encoder, sizes):
    model, program = encoder
    inputs = example_inputs(model, sizes)
    expected = copy.deepcopy(model).eval()(**inputs)
    torch.testing.assert_close(program.module()(**inputs), expected)
    torch.testing.assert_close(program.module()(*inputs.values()), expected)


def test_the_model_is_left_as_it_was_and_the_weights_keep_their_names(encoder):
    model, program = encoder
    assert model.training and model.dropout.training
    assert program.state_dict.keys() == model.state_dict().keys()
    assert isinstance(program, torch.export.ExportedProgram)


def test_a_saved_program_runs_without_this_package(encoder, tmp_path, run_python):
    torch.export.save(encoder[1], tmp_path / "encoder.pt2")
    source = """
        import sys, torch
        module = torch.export.load(sys.argv[1]).module()
        encoded, _ = module(signal=torch.zeros(5, 80, 41), length=torch.ones(5).long())
        print(*encoded.shape, "neuraltypes" in sys.modules)
    """
    assert run_python(source, tmp_path / "encoder.pt2") == "5 8 21 False"


def test_one_name_is_one_symbol_even_where_no_operation_joins_the_tensors():
    @typecheck
    def apart(x: T("B T 5"), y: T("T B U"), z: T("2*T _ 1"), w: T("*rest T"), v: T("*rest")):
        return x + 1, y + 1, z + 1, w + 1, v + 1

    program = export(apart, example_inputs(apart, {"rest": (6, 7)}))
    (b, t, five), y, (twice, free, one), w, v = input_shapes(program)
    assert (five, one, twice) == (5, 1, f"2*{t}")
    assert y[:2] == (t, b) and w == (*v, t)
    assert len({b, t, y[2], free, *v} - {*range(100)}) == 6
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(**example_inputs(apart, {"rest": (6, 7)}) | {"y": torch.zeros(2, 2, 2)})


def test_two_time_axes_in_the_spelling_of_nemo_stay_independent():
    @typecheck(input_types=dict.fromkeys("xy", NeuralType(("B", "T"))))
    def join(x, y):
        return torch.cat([x, y], 1)

    assert export(join).module()(torch.zeros(2, 9), torch.zeros(2, 4)).shape == (2, 13)


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_given_inputs_serve_in_any_form_and_with_a_batch_of_one(pack):
    model = declaring(T("B T {self.inner.in_features}"), nn.Linear(6, 2))
    x = torch.randn(4, 9, 6)
    torch.testing.assert_close(export(model, pack(torch.randn(1, 5, 6))).module()(x), model(x))


def test_a_tensor_that_is_given_twice_makes_two_inputs():
    def subtract(x: T("B"), y: T("B")):
        return x - y

    x = torch.ones(3)
    assert export(subtract, (x, x)).module()(torch.ones(4), torch.zeros(4)).tolist() == [1] * 4


def test_inputs_that_break_the_declaration_are_refused():
    with pytest.raises(NeuralTypeError, match="fixed at 5"):
        export(declaring(T("B 5"), nn.Identity()), torch.zeros(2, 4))


def test_a_time_axis_that_python_code_fixes_gets_a_warning():
    with pytest.warns(UserWarning, match="takes only T=16"):
        export(declaring(T("B T"), lambda x: sum(x[:, step] for step in range(x.shape[1]))))


def test_a_method_can_be_exported_and_can_call_its_module():
    class Net(nn.Linear):
        def classify(self, x: T("B 4")):
            return self(x).argmax(1)

    net, x = Net(4, 3), torch.randn(9, 4)
    net.register_forward_hook(lambda module, args, result: -result)
    program = export(net.classify)
    assert torch.equal(program.module()(x), net.classify(x))
    assert set(program.graph_signature.parameters) == {"weight", "bias"}


def test_the_hooks_of_the_model_are_part_of_both_exports(tmp_path):
    model, x = declaring(T("B 4"), nn.Linear(4, 3)), torch.randn(9, 4)
    model.register_forward_hook(lambda module, args, result: result * 2)
    export_onnx(model, tmp_path / "model.onnx")
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", {"x": x}), {"output": model(x)})
    torch.testing.assert_close(export(model).module()(x), model(x))


def test_the_buffers_and_constants_of_the_model_itself_are_exported():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", torch.rand(4))
            self.register_buffer("passing", torch.rand(4), persistent=False)
            self.constant = torch.rand(4)

        def forward(self, x: T("B D")):
            return x + self.kept + self.passing * self.constant

    model, x = Shift(), torch.randn(9, 4)
    program = export(model)
    assert list(program.state_dict) == ["kept"]
    torch.testing.assert_close(program.module()(x), model(x))


@typecheck
@dataclasses.dataclass
class Batch:
    tokens: T("B T")
    states: list[T("B 4")]


@dataclasses.dataclass
class Scores:
    total: T("B")
    missing: T("B") = None


class Parts(NamedTuple):
    add: T("B T")
    same: list[T("B 4")]


def test_records_go_in_and_out():
    @typecheck
    def score(batch: Batch, scale: float = 2.0) -> Scores:
        return Scores(scale * batch.tokens.sum(1) + batch.states[1][:, 0])

    inputs = example_inputs(score, {"B": 9, "T": 5})
    torch.testing.assert_close(export(score).module()(**inputs).total, score(**inputs).total)


FOREIGN = {
    "conv net": (Float[Tensor, "b c h w"], lenet, {"b": 7}),
    "transformer": (
        Float[Tensor, "b t d"],
        lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        {"b": 7, "t": 5},
    ),
    "LSTM": (T("T B D"), lambda: nn.LSTM(5, 6), {"B": 7, "T": 9}),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_the_layers_of_torch_run_at_other_sizes_in_both_exports(name, tmp_path):
    annotation, build, sizes = FOREIGN[name]
    model = declaring(annotation, build()).eval()
    inputs = example_inputs(model, sizes)
    expected = model(**inputs)
    torch.testing.assert_close(export(model).module()(**inputs), expected)
    export_onnx(model, tmp_path / "model.onnx")
    first = next(iter(run_onnx(tmp_path / "model.onnx", inputs).values()))
    torch.testing.assert_close(first, expected[0] if name == "LSTM" else expected)


def test_onnx_has_the_names_of_the_ports_and_axes_and_runs_at_other_sizes(tmp_path):
    model, path = Encoder().eval(), tmp_path / "encoder.onnx"
    export_onnx(model, path)
    ports = {
        port.name: [axis.dim_param or axis.dim_value for axis in port.type.tensor_type.shape.dim]
        for port in onnx.load(path).graph.input
    }
    assert ports == {"signal": ["B", 80, "T"], "length": ["B"]}
    for sizes in {"B": 1, "T": 3}, {"B": 7, "T": 101}:
        inputs = example_inputs(model, sizes)
        expected = dict(zip(["encoded", "length_out"], model(**inputs), strict=True))
        torch.testing.assert_close(run_onnx(path, inputs), expected)


def test_onnx_names_the_tensors_of_nests_by_their_paths(tmp_path):
    @typecheck
    def split(batch: Batch, step: int = 1) -> Parts:
        return Parts((batch.tokens + step) * 2, [batch.states[0], batch.states[0]])

    export_onnx(split, tmp_path / "split.onnx", example_inputs(split) | {"step": 2})
    tokens, state = torch.ones(2, 3).long(), torch.rand(2, 4)
    inputs = {"batch.tokens": tokens, "batch.states.0": state, "batch.states.1": state + 1}
    expected = {"add": tokens * 6, "same.0": state, "same.1": state}
    torch.testing.assert_close(run_onnx(tmp_path / "split.onnx", inputs), expected)


def test_onnx_takes_the_state_of_an_rnn_whose_size_the_weights_fix(tmp_path):
    class Step(nn.GRU):
        def run(self, x: T("T B D"), state: T("layers B H")):
            return self(x, state)

    model = Step(3, 5)
    inputs = example_inputs(model.run, {"B": 7, "T": 4})
    export_onnx(model.run, tmp_path / "step.onnx")
    torch.testing.assert_close(tuple(run_onnx(tmp_path / "step.onnx", inputs).values()), model.run(**inputs))


def test_onnx_says_which_extra_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"neuraltypes\[onnx\]"):
        export_onnx(Encoder())


def test_a_program_names_the_input_that_is_missing():
    with pytest.raises(TypeError, match=r"takes the inputs \['input1', 'input2'\], but got 1 by position"):
        export(nn.Bilinear(3, 3, 1), (torch.ones(2, 3), torch.ones(2, 3))).module()(torch.ones(2, 3))


def test_input_types_describe_a_model_that_has_none(tmp_path):
    types = {"input": nt.spec("batch steps D")}
    assert export(nn.Linear(8, 2), input_types=types).module()(torch.ones(5, 7, 8)).shape == (5, 7, 2)
    (port,) = export_onnx(nn.Linear(8, 2), input_types=types).model.graph.inputs
    assert str(port.shape) == "[batch,steps,8]"


@pytest.mark.parametrize(
    ("options", "files", "weights", "inputs"),
    [
        ({}, 1, 2, 1),
        ({"external_data": True}, 2, 2, 1),
        ({"export_params": False}, 1, 0, 1),
        ({"keep_initializers_as_inputs": True}, 1, 2, 3),
    ],
    ids=str,
)
def test_onnx_options_decide_where_the_weights_go(options, files, weights, inputs, tmp_path):
    export_onnx(nn.Linear(64, 64), tmp_path / "m.onnx", torch.ones(2, 64), **options)
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert (len(list(tmp_path.iterdir())), len(graph.initializer), len(graph.input)) == (
        files,
        weights,
        inputs,
    )


def test_an_option_about_the_file_needs_a_path():
    with pytest.raises(TypeError, match="give a path"):
        export_onnx(nn.Linear(4, 4), None, torch.ones(2, 4), external_data=True)


class Untyped(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.linear, self.table, self.conv = nn.Linear(4, 4), nn.Embedding(6, 4), nn.Conv2d(3, 3, 3, 2)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


def in_windows(_, x):
    x = nn.functional.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))
    batch, channels, height, width = x.shape
    windows = x.view(batch, channels, height // 4, 4, width // 4, 4).permute(0, 2, 4, 3, 5, 1)
    return windows.reshape(-1, 16, channels).softmax(1).view(batch, -1, channels)


@pytest.mark.parametrize(
    ("compute", "x", "fixed"),
    [
        (lambda m, x: sum(m.linear(x[:, t]) for t in range(x.shape[1])), torch.ones(2, 5, 4), "x.shape[1]=5"),
        (lambda m, x: m.linear(x) + m.table.weight, torch.ones(2, 6, 4), "x.shape[1]=6"),
        (lambda m, x: m.table(x) + m.table.weight, torch.ones(2, 6).long(), "x.shape[1]=6"),
        (lambda m, x: torch.stack(list(x.unbind(1))), torch.ones(2, 9), "x.shape[1]=9"),
        (lambda m, x: m.linear(x).view(len(x), -1), torch.ones(3, 5, 4), "x.shape[0]=3"),
        (in_windows, torch.ones(2, 1, 16, 12), "x.shape[2]=16, x.shape[3]=12"),
    ],
    ids=["a loop", "positions", "tokens", "a waveform", "the batch", "windows"],
)
def test_an_undeclared_axis_that_gets_fixed_gets_a_warning(compute, x, fixed):
    with pytest.warns(UserWarning, match="takes only") as caught:
        program = export(Untyped(compute), x)
    assert f"takes only {fixed}:" in str(caught[-1].message)
    assert program.module()(x).shape == Untyped(compute)(x).shape


@pytest.mark.parametrize(
    ("compute", "x", "other"),
    [
        (lambda m, x: m.linear(x), torch.ones(2, 5, 4), torch.ones(3, 9, 4)),
        (
            lambda m, x: m.conv(m.conv(m.conv(x))).flatten(1),
            torch.ones(2, 3, 32, 32),
            torch.ones(3, 3, 50, 41),
        ),
    ],
    ids=["features", "an image"],
)
def test_undeclared_features_and_channels_are_fixed_without_a_word(compute, x, other):
    model = Untyped(compute)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the export of")
        torch.testing.assert_close(export(model, x).module()(other), model(other))


def test_a_language_model_returns_the_tensors_of_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    inputs = example_inputs(model, {"B": 5, "T": 7})
    exported, eager = export(model).module()(**inputs), model(**inputs)
    torch.testing.assert_close(exported.logits, eager.logits)
    torch.testing.assert_close(
        exported.past_key_values["layers.0.keys"], eager.past_key_values.layers[0].keys
    )
