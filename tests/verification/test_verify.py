import json
import pickle
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import pytest
import torch
from graph.typed_models import declaring
from torch import Tensor, nn
from verification.zoo import LENGTHS, SEQUENCE, D, Step, lengths, sandwich, sequences

from neuraltypes import (
    LengthsType,
    LogitsType,
    LogprobsType,
    MelSpectrogramType,
    NeuralModule,
    NeuralType,
    VerificationBase,
    export,
    spec,
    trace,
    typecheck,
    verify,
)
from neuraltypes.verification import Result, VerificationError

DEFAULTS = ["types", "batch_independence", "padding_invariance", "dead_parameters", "finite"]
DEFAULTS += ["determinism", "registered_parameters"]


class Tagger(nn.Module):
    def __init__(self, axis=-1):
        super().__init__()
        self.table, self.norm, self.axis = nn.Embedding(10, D), nn.BatchNorm1d(D), axis

    @typecheck
    def forward(
        self,
        tokens: Annotated[Tensor, spec("B T", dtype="int")],
        n: Annotated[Tensor, spec("B", LengthsType)],
    ) -> Annotated[Tensor, spec("B T V", LogitsType)]:
        return self.norm(nn.functional.dropout(self.table(tokens), 0.1, self.training).mT).mT.cumsum(
            self.axis
        )


class Decoder(nn.Module):
    @typecheck
    def forward(
        self, scores: Annotated[Tensor, spec("B T V", LogprobsType)]
    ) -> Annotated[Tensor, spec("B T V")]:
        return scores.exp()


class Pipeline(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.tagger, self.decoder, self.between = Tagger(), Decoder(), between

    def forward(
        self,
        tokens: Annotated[Tensor, spec("B T", dtype="int")],
        n: Annotated[Tensor, spec("B", LengthsType)],
    ):
        return self.decoder(self.between(self.tagger(tokens, n)))


def statuses(report):
    return {name: result.status for name, result in report.results.items()}


@pytest.mark.parametrize(
    "context",
    [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["plain", "no_grad", "inference_mode", "autocast", "another default device"],
)
def test_a_typed_model_needs_no_set_up_in_any_context(context):
    sound, mixing = Tagger(), Tagger(axis=0)
    with context():
        report = verify(sound, causal=True)
        assert statuses(verify(mixing))["batch_independence"] == "failed"
    assert statuses(report) == dict.fromkeys([*DEFAULTS, "causality"], "passed")
    assert report.ok
    report.raise_if_failed()


def test_the_default_checks_come_in_a_fixed_order():
    assert list(verify(Tagger()).results) == DEFAULTS


def test_an_example_with_one_sample_is_made_larger():
    model = Tagger(axis=0)
    model.input_example = lambda: (torch.tensor([[1, 2, 3]]), torch.tensor([3]))
    assert statuses(verify(model))["batch_independence"] == "failed"


def test_a_single_sample_does_not_stop_batch_norm():
    report = verify(nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(D)), torch.randn(1, D))
    assert [name for name, status in statuses(report).items() if status != "skipped"] == DEFAULTS[3:]
    assert report.ok


def test_a_violation_behind_a_lost_tag_fails_types_and_the_other_checks_still_run():
    assert verify(Pipeline(lambda logits: logits.log_softmax(-1))).ok
    report = verify(Pipeline(lambda logits: logits / 2))
    assert statuses(report) == dict.fromkeys(DEFAULTS, "passed") | {"types": "failed"}
    result = report.results["types"]
    assert (result.witness.input, result.witness.module) == ("scores", "decoder")
    assert "log_softmax" in result.reason


def test_a_violation_that_stops_the_model_skips_the_other_checks():
    report = verify(Tagger(), (torch.rand(2, 3), torch.tensor([3, 2])))
    assert statuses(report) == dict.fromkeys(DEFAULTS, "skipped") | {"types": "failed"}


def test_what_a_well_typed_model_raises_is_passed_on():
    with pytest.raises(IndexError):
        verify(Tagger(axis=7), (torch.full((2, 3), 9), torch.tensor([3, 2])))


@pytest.mark.parametrize(
    ("types", "status", "port"),
    [
        ({}, "skipped", None),
        ({"input_types": {"input": SEQUENCE}, "output_types": {"y": SEQUENCE}}, "passed", None),
        ({"input_types": {"input": spec("B D")}}, "failed", "input"),
        ({"output_types": {"y": spec("B T 3")}}, "failed", "y"),
    ],
)
def test_type_arguments_are_checked_too(types, status, port):
    result = verify(nn.GRU(D, D, batch_first=True), sequences(), checks="types", **types).results["types"]
    assert result.status == status
    assert port == (result.witness and (result.witness.input or result.witness.output))


def test_types_that_no_decorator_enforces_are_checked():
    class Undecorated(NeuralModule):
        input_types, output_types = {"x": SEQUENCE}, {"y": NeuralType(("B",))}

        def forward(self, x):
            return x

    assert verify(Undecorated()).results["types"].witness.output == "y"


def test_types_is_skipped_while_checks_are_off():
    with typecheck.disable_checks():
        assert statuses(verify(Tagger())) == dict.fromkeys(DEFAULTS, "passed") | {"types": "skipped"}


def test_inputs_are_generated_from_type_arguments():
    model = sandwich(lambda m, x, n: x.flip(1))
    report = verify(model, input_types={"x": spec(f"B T {D}"), "lengths": LENGTHS})
    assert statuses(report)["padding_invariance"] == "failed"


@pytest.mark.parametrize(
    "inputs",
    [(sequences(), lengths()), {"lengths": lengths(), "x": sequences()}],
    ids=["positional", "keywords"],
)
def test_a_witness_names_the_port_however_it_was_passed(inputs):
    result = verify(sandwich(lambda m, x, n: x.flip(0)), inputs).results["batch_independence"]
    assert result.witness.input == "x"


def test_a_witness_leads_into_containers():
    model = Step(lambda m, batch: {"a": batch[0]["x"], "b": [batch[1]["x"].flip(0)]})
    witness = verify(model, [{"x": sequences()}, {"x": sequences()}]).results["batch_independence"].witness
    assert (witness.input, witness.output) == ("input.0[1]['x']", "output['b'][0]")


def test_a_compiled_model_is_verified_without_compiling(compiler):
    report = verify(compiler(sandwich(lambda m, x: x.flip(0))), sequences())
    assert report.results["batch_independence"].witness.module == "middle"
    assert not compiler.graphs


def test_results_do_not_depend_on_the_random_state():
    model = sandwich(lambda m, x: x[torch.randperm(len(x))])
    reports = []
    for seed in range(3):
        torch.manual_seed(seed)
        reports.append(verify(model, sequences()))
    assert reports[0] == reports[1] == reports[2]
    assert not reports[0].ok


def test_a_report_prints_as_a_table_converts_to_json_and_raises():
    report = verify(Step(lambda m, x: x.roll(1, 0)), torch.eye(2), checks=["batch_independence", "finite"])
    failure = (
        "check               status  detail\n"
        "batch_independence  failed  output[1, 0] depends on another sample, input.0[0, :]\n"
        "                            first at fault: the model (Step)\n"
        "                            note: no input declares a batch axis, so it was taken to be axis 0"
    )
    assert str(report) == f"{failure}\nfinite              passed  the outputs and the gradients"
    assert json.loads(report.to_json()) == report.to_dict()
    assert report.to_dict()["ok"] is bool(report) is False
    assert report.to_dict()["results"]["batch_independence"]["witness"]["input_index"] == [0, None]
    with pytest.raises(VerificationError) as caught:
        report.raise_if_failed()
    assert str(caught.value) == f"the model failed verification\n{failure}"
    assert pickle.loads(pickle.dumps(caught.value)).report == report


class StaysPositive(VerificationBase):
    def check(self, inputs):
        self.model.eval()
        return (self._model_forward(self._get_input_array_copy(inputs)) >= 0).all()


class Unsure(VerificationBase):
    def check(self, inputs):
        return Result("skipped", "not today")


@pytest.mark.parametrize(("model", "status"), [(nn.ReLU(), "passed"), (nn.Tanh(), "failed")])
def test_checks_of_your_own_run_isolated_beside_the_others(model, status):
    report = verify(model, sequences(), checks=[StaysPositive, "finite", Unsure])
    assert statuses(report) == {"StaysPositive": status, "finite": "passed", "Unsure": "skipped"}
    assert model.training


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"checks": ["causal"]}, ValueError, "unknown check 'causal': use types, batch_independence"),
        ({"checks": []}, ValueError, "nothing would be verified"),
        ({"input_types": {"x": SEQUENCE}}, ValueError, "input_types has 'x', but Linear.forward takes input"),
        ({"input_types": {"input": "B T D"}}, TypeError, "must be a NeuralType"),
        ({"inputs": None}, ValueError, "declares no inputs"),
        ({"model": nn.Linear}, TypeError, "expected a module, a method or a function"),
    ],
)
def test_a_mistake_in_the_call_gets_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        verify(**{"model": nn.Linear(D, D), "inputs": sequences()} | arguments)


@pytest.mark.parametrize("run", [verify, partial(verify, checks="finite"), trace, export])
@pytest.mark.parametrize("batch", [{"x": torch.ones(2, 3)}, [torch.ones(2, 3), torch.ones(2, 3)]])
def test_a_batch_that_the_signature_cannot_take_gets_the_rule_for_inputs(run, batch):
    with pytest.raises(TypeError, match="a tuple is positional, a dict is keywords"):
        run(nn.Bilinear(3, 3, 1), batch)


@pytest.mark.parametrize(("meaning", "status"), [(MelSpectrogramType, "passed"), (LogitsType, "failed")])
def test_a_logarithm_of_generated_inputs_is_finite_or_says_where_they_came_from(meaning, status):
    result = verify(declaring(Annotated[Tensor, spec("B D T", meaning)], torch.log)).results["finite"]
    assert result.status == status
    assert ("inputs were generated" in "".join(result.notes)) == (status == "failed")


@pytest.mark.parametrize(
    ("model", "options", "ok"),
    [
        (nn.Linear(D, D), {}, True),
        (nn.Linear(D, D), {"checks": ["finite", "padding_invariance"]}, False),
        (nn.ReLU(), {"causal": True}, False),
        (nn.ReLU(), {"checks": ["finite", Unsure]}, False),
        (Step(lambda m, x: None), {}, False),
    ],
)
def test_a_report_is_not_ok_if_a_named_check_or_every_check_saw_nothing(model, options, ok):
    report = verify(model, sequences(), **options)
    assert "failed" not in statuses(report).values()
    assert report.ok == report.to_dict()["ok"] == ok == ("saw nothing" not in str(report))
    with nullcontext() if ok else pytest.raises(VerificationError, match="saw nothing"):
        report.raise_if_failed()


def with_spares():
    return sandwich(lambda m, x: x, spare=nn.Linear(D, D), spare_too=nn.Linear(D, D, bias=False))


@pytest.mark.parametrize(
    ("accept", "dead"),
    [
        (["middle.spare.weight"], ("middle.spare.bias", "middle.spare_too.weight")),
        (["middle.spare"], ("middle.spare_too.weight",)),
        ("dead_parameters:*.weight", ("middle.spare.bias",)),
        (["middle.spare*"], ()),
    ],
)
def test_an_accepted_parameter_does_not_hide_another(accept, dead):
    report = verify(with_spares(), sequences(), accept=accept)
    witness = report.results["dead_parameters"].witness
    assert (witness.parameters if witness else ()) == dead
    assert report.ok == (not dead)
    assert report.notes[-1].startswith("accepted: ")


@pytest.mark.parametrize(
    ("accept", "output"),
    [([], "output[0]"), (["output[0]"], "output[1]"), (["output"], None), (["finite:output"], "output[0]")],
)
def test_an_accepted_output_does_not_hide_another(accept, output):
    report = verify(Step(lambda m, x: (x.flip(0), x.roll(1, 0))), sequences(), accept=accept)
    assert report.ok == (output is None)
    assert report.ok or report.results["batch_independence"].witness.output == output


def test_a_finding_is_accepted_by_its_module_and_stays_in_the_report():
    report = verify(sandwich(lambda m, x: x.flip(0)), sequences(), accept=["middle", "gone"])
    assert report.ok
    assert report.results["batch_independence"].reason.startswith("accepted: output[")
    assert report.notes == ("accepted: middle", "accept matches no finding: gone")


class Autoencoder(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Linear(D, D), nn.Softmax(axis)), nn.Linear(D, D)

    def encode(self, x: Annotated[Tensor, spec("B T 8")]):
        return self.encoder(x)


@pytest.mark.parametrize("inputs", [None, sequences()], ids=["generated", "given"])
def test_a_method_is_verified_without_the_modules_that_it_does_not_use(inputs):
    assert verify(Autoencoder(-1).encode, inputs).ok
    report = verify(Autoencoder(0).encode, inputs)
    assert list(report.problems) == ["batch_independence"]
    assert report.results["batch_independence"].witness.module == "encoder.1"


def test_a_function_is_verified_with_the_modules_that_it_names():
    sound, mixing = Autoencoder(-1), Autoencoder(0)
    assert verify(lambda x: sound.encode(x).tanh(), sequences()).ok
    assert verify(nn.functional.silu, sequences()).ok
    assert "mixing.encoder.1 (Softmax)" in str(verify(lambda x: mixing.encode(x), sequences()))
    assert "first at fault: the function" in str(verify(lambda x: x - x.mean(0), sequences()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("types", [None, {"y": spec("B D")}])
def test_an_annotation_that_cannot_be_read_is_no_warning_without_a_decorator(types):
    class Undecorated(nn.Linear):
        def forward(self, x: "Annotated[missing.Tensor, spec('B D')]") -> "missing.Tensor":  # noqa: F821
            return super().forward(x)

    assert verify(Undecorated(D, D), torch.randn(3, D), output_types=types).ok


def test_a_function_that_is_written_in_c_is_verified():
    assert verify(torch.tanh, sequences()).ok
    assert "batch_independence" in verify(torch.softmax, (sequences(), 0)).problems
