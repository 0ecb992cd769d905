"""What `example_inputs` does with a module: its weights, its own example, and its state."""

import pytest
import torch
from graph.typed_models import T, declaring, lenet
from jaxtyping import Float
from torch import Tensor, nn

import neuraltypes as nt
from neuraltypes import NeuralModule, NeuralType, NeuralTypeError, example_inputs, typecheck
from neuraltypes.inputs import GuessError


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize(
    ("annotation", "build", "fixed"),
    [
        (T("B T D"), lambda: nn.Linear(80, 3), {2: 80}),
        (T("... d"), lambda: nn.LayerNorm(77), {1: 77}),
        (T("B D T"), lambda: nn.Conv1d(80, 8, 41), {1: 80}),
        (T("B C H W"), lambda: nn.Conv2d(1, 2, 3), {1: 1}),
        (T("B C H W"), lambda: nn.Conv2d(12, 12, 3, groups=4), {1: 12}),
        (T("T B F"), lambda: nn.LSTM(13, 5), {2: 13}),
        (Float[Tensor, "b c h w"], lenet, {1: 3, 2: 32, 3: 32}),
        (Float[Tensor, "seq batch dim"], lambda: nn.TransformerEncoderLayer(32, 4, 8), {2: 32}),
        (T("B D"), lambda: declaring(T("B 9"), nn.Identity()), {1: 9}),
    ],
)
def test_sizes_that_the_model_fixes_are_found(annotation, build, fixed, device):
    model = declaring(annotation, build())
    x = example_inputs(model, device=device)["x"]
    assert {axis: x.shape[axis] for axis in fixed} == fixed
    assert x.is_meta == (device == "meta")
    model(torch.zeros(x.shape))


class Joint(NeuralModule):
    def __init__(self):
        super().__init__()
        self.input_types = dict.fromkeys(["audio", "text"], NeuralType(("B", "T", "D")))
        self.audio, self.text = nn.Linear(12, 5), nn.Linear(20, 5)

    @typecheck
    def forward(self, audio, text):
        return self.audio(audio)[:, :, None] + self.text(text)[:, None]


def test_two_axes_with_one_label_can_differ():
    assert [value.shape[2] for value in example_inputs(Joint()).values()] == [12, 20]


@pytest.mark.parametrize(
    ("model", "message", "hint"),
    [
        (declaring(T("B D T"), nn.Linear(80, 3)), r"pass sizes=\{'T': 80\}", {"T": 80}),
        (declaring(T("B D"), lambda x: x + torch.ones(7, 1)), r"pass sizes=\{'B': 7\}", {"B": 7}),
        (
            declaring(T("B X Y"), nn.Sequential(nn.Flatten(), nn.Linear(91, 2))),
            r"(?s)guessed sizes B=3, X=4, Y=6.*cannot be multiplied.*pass sizes=\{'X': ..., 'Y': ...\}",
            {"X": 7, "Y": 13},
        ),
    ],
)
def test_a_failure_on_a_guessed_size_says_which_size_to_pass(model, message, hint):
    with pytest.raises(ValueError, match=message):
        example_inputs(model)
    model(**example_inputs(model, hint))


def test_the_error_keeps_the_inputs_that_show_the_mix_up():
    with pytest.raises(GuessError) as caught:
        example_inputs(declaring(T("B D T"), nn.Linear(80, 3)))
    assert caught.value.inputs["x"].shape == (3, 4, 16)
    assert "cannot be multiplied" in str(caught.value.__cause__)


def test_sizes_are_not_made_equal_to_hide_a_mix_up():
    with pytest.raises(ValueError, match="must match the size"):
        example_inputs(declaring(T("B X Y"), lambda x: x + x.transpose(1, 2)))


def test_a_broken_declaration_shows_when_the_model_is_called():
    class Transposing(nn.Module):
        @typecheck
        def forward(self, x: T("B T D")) -> T("B T D"):
            return x.transpose(1, 2)

    inputs = example_inputs(Transposing())
    with pytest.raises(NeuralTypeError, match="output"):
        Transposing()(**inputs)


def test_the_model_does_not_run_if_no_size_is_guessed():
    calls = []
    example_inputs(declaring(T("B D"), calls.append), {"B": 2, "D": 5})
    assert not calls


@pytest.mark.parametrize("device", [None, "meta"])
def test_the_model_is_left_as_it_was(device):
    model = declaring(
        T("B", nt.TokenIndex), nn.Sequential(nn.Embedding(2, 9, max_norm=0.1), nn.BatchNorm1d(9))
    )
    parameters, before = list(model.parameters()), {k: v.clone() for k, v in model.state_dict().items()}
    example_inputs(model, device=device)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model.training and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_a_lazy_layer_stays_lazy():
    model = declaring(T("B D"), nn.LazyLinear(3))
    example_inputs(model)
    assert model(torch.zeros(2, 50)).shape == (2, 3)


def test_inputs_have_the_dtype_and_device_of_the_weights():
    x = example_inputs(
        declaring(T("B D", dtype="float"), nn.Linear(9, 2, dtype=torch.float64, device="meta"))
    )["x"]
    assert (x.dtype, x.is_meta, x.shape[1]) == (torch.float64, True, 9)


def test_a_model_that_reads_values_gets_meta_inputs_all_the_same():
    assert example_inputs(declaring(T("B D"), lambda x: x.sum().item()), device="meta")["x"].is_meta


@pytest.mark.parametrize("wrap", [nn.Sequential, torch.compile, nn.DataParallel])
def test_a_wrapper_takes_what_it_wraps_takes(wrap):
    (x,) = example_inputs(wrap(declaring(T("B D"), nn.Linear(7, 2)))).values()
    assert x.shape[1] == 7


class Supplying(NeuralModule):
    def __init__(self, example):
        super().__init__()
        self.input_example = example
        self.input_types = {"x": NeuralType(("T", "B")), "n": NeuralType(("B",), nt.LengthsType())}

    @typecheck
    def forward(self, x, n):
        return x


X, N = torch.full((5, 1), 7.0), torch.tensor([4])


@pytest.mark.parametrize("example", [(X, N), [X, N], {"x": X, "n": N}, (X, {"n": N})])
def test_the_modules_own_example_wins(example):
    torch.testing.assert_close(example_inputs(Supplying(lambda: example)), {"x": X, "n": N})


def test_the_modules_own_example_follows_the_seed_the_device_and_the_sizes():
    model = Supplying(lambda max_batch=1, max_dim=3: (torch.rand(max_dim, max_batch), N.repeat(max_batch)))
    state = torch.get_rng_state()
    first, again = (example_inputs(model, {"B": 4, "T": 9})["x"] for _ in range(2))
    assert first.shape == (9, 4) and torch.equal(first, again) and torch.equal(state, torch.get_rng_state())
    assert example_inputs(model, device="meta")["n"].is_meta


def test_a_fixed_example_is_repeated_for_a_batch_size_and_refuses_other_sizes():
    model = Supplying(lambda: (X, N))
    torch.testing.assert_close(example_inputs(model, {"B": 3}), {"x": X.repeat(1, 3), "n": N.repeat(3)})
    with pytest.raises(ValueError, match="which has T=5, so they cannot have T=9"):
        example_inputs(model, {"T": 9})


def test_a_failure_names_the_given_size_that_may_be_at_fault():
    with pytest.raises(GuessError, match=r"(?s)and the given D=5.*typed_models.py:\d+.*sizes=\{'D': ...\}"):
        example_inputs(declaring(T("B D"), nn.Linear(8, 3)), {"D": 5})


def test_t_sets_the_only_time_axis_whatever_it_is_called():
    model = declaring(Float[Tensor, "batch seq d"], nn.Linear(8, 3))
    assert example_inputs(model, {"B": 2, "T": 7})["x"].shape == (2, 7, 8)
