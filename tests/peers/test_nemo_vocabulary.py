"""Our names, class hierarchy, comparisons and `NeuralModule` methods are NeMo's."""

import inspect
import itertools
import pkgutil

import pytest
import torch
from peers.libraries import load, outcome, run_on, tagged, typed


@pytest.fixture
def same(stock):
    """Runs a scenario on both libraries, requires the same result, and gives it."""

    def run(scenario, *args):
        ours = run_on("neuraltypes", scenario, *args)
        assert ours == stock(run_on, "nemo", scenario, *args)
        return ours

    return run


def classes_of(module):
    return [
        name for name, cls in inspect.getmembers(module, inspect.isclass) if cls.__module__ == module.__name__
    ]


def defined_names():
    """Each class that NeMo's package of types defines, exported or not, by module."""
    from nemo.core import neural_types

    modules = {
        part.name: getattr(neural_types, part.name) for part in pkgutil.iter_modules(neural_types.__path__)
    }
    return {name: classes_of(module) for name, module in modules.items()}


@pytest.fixture(scope="module")
def names(stock):
    return stock(defined_names)


def element(nt, name):
    """NeMo does not export one of its element types."""
    return getattr(nt, name, None) or getattr(nt.elements, name)


def unpatched_names(names):
    import nemo.core

    import neuraltypes

    places = {getattr(nemo.core.neural_types, module): found for module, found in names.items()}
    places[nemo.core] = places[nemo.core.classes.common] = ["typecheck", "is_typecheck_enabled"]
    return [
        name
        for module, found in places.items()
        for name in found
        if getattr(module, name) is not getattr(neuraltypes, name)
    ]


def test_the_patch_replaces_every_name(patched, names):
    assert "NeuralPortNameMismatchError" in names["neural_type"]
    assert patched(unpatched_names, names) == []


def ancestors(nt, names):
    return {
        name: [cls.__name__ for cls in element(nt, name).__mro__ if cls.__name__ in names] for name in names
    }


def test_classes_have_the_same_ancestors(same, names):
    found = same(ancestors, list(itertools.chain(*names.values())))
    assert found["MelSpectrogramType"] == [
        "MelSpectrogramType",
        "SpectrogramType",
        "ChannelType",
        "ElementType",
    ]


def test_we_have_no_element_type_of_our_own(names):
    from neuraltypes.types import elements

    assert classes_of(elements) == names["elements"]


def enumerations(nt):
    enums = nt.AxisKind, nt.NeuralTypeComparisonResult
    members = {name: (one.value, str(one)) for enum in enums for name, one in enum.__members__.items()}
    labels = "B n batch T time T_text D C channel W width H height S singleton seq sequence flowgroup Any"
    kinds = [nt.AxisKind.from_str(label).name for label in labels.split()]
    return members, kinds, [outcome(nt.AxisKind.from_str, label) for label in ("V", "t_", "dimension", "")]


def test_enumerations_and_axis_labels_are_the_same(same):
    assert same(enumerations)[2] == ["ValueError"] * 4


def parameters(nt, path):
    function = nt
    for name in path.split("."):
        function = element(function, name)
    return {name: repr(part.default) for name, part in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize(
    "path",
    [
        *(f"{name}.__init__" for name in ("NeuralType", "AxisType", "AudioSignal", "VideoSignal")),
        *(f"NeuralPort{name}MismatchError.__init__" for name in ("Name", "NmTensor")),
        *("NeuralType.compare", "NeuralType.compare_and_raise_error", "ElementType.compare"),
        *(f"NeuralModule.{name}" for name in ("freeze", "unfreeze", "as_frozen", "input_example")),
        *(f"typecheck.{name}" for name in ("set_typecheck_enabled", "set_semantic_check_enabled")),
        *(f"typecheck.{name}" for name in ("disable_checks", "disable_semantic_checks", "enable_wrapping")),
    ],
)
def test_we_take_each_call_that_nemo_takes(stock, path):
    theirs, ours = stock(run_on, "nemo", parameters, path), run_on("neuraltypes", parameters, path)
    assert list(ours) == list(theirs)
    assert all(default in (ours[name], repr(inspect.Parameter.empty)) for name, default in theirs.items())


def own_attributes(nt):
    return {name for name in vars(nt.NeuralModule) if not name.startswith("_")}


def test_neural_module_defines_the_same_methods(same):
    assert "as_frozen" in same(own_attributes)


def compare_elements(nt, names):
    types = [element(nt, name)() for name in names]
    types += [cls(rate) for cls in (nt.AudioSignal, nt.VideoSignal) for rate in (8000, 16000)]
    return [first.compare(second).name for first in types for second in types]


def test_every_pair_of_element_types_compares_the_same(same, names):
    found = set(same(compare_elements, names["elements"]))
    assert found == {"SAME", "LESS", "GREATER", "INCOMPATIBLE", "SAME_TYPE_INCOMPATIBLE_PARAMS"}


def compare_axes(nt):
    batch, time = nt.AxisKind.Batch, nt.AxisKind.Time
    axes = [nt.AxisType(kind, size) for kind in (batch, time) for size in (None, 2, 3)]
    shapes = [None, *(shape for rank in range(3) for shape in itertools.product(axes, repeat=rank))]
    shapes += [("any", "T"), (nt.AxisType(batch, is_list=True), nt.AxisType(time))]
    elements = nt.VoidType(), nt.LabelsType(), nt.MaskType()
    types = [nt.NeuralType(shape, meaning) for shape in shapes for meaning in elements]
    return [first.compare(second).name for first in types for second in types]


def test_every_pair_of_small_shapes_compares_the_same(same):
    assert {"TRANSPOSE_SAME", "DIM_INCOMPATIBLE"} < set(same(compare_axes))


def freezing(nt, steps):
    module = typed(nt)
    module.trained, module.fixed = torch.nn.Linear(2, 2), torch.nn.Linear(2, 3).requires_grad_(False)
    states = []

    def note():
        states.append((module.training, module.num_weights, module.input_example()))

    def as_frozen():
        with module.as_frozen():
            note()

    actions = {"partial": lambda: module.unfreeze(partial=True), "as_frozen": as_frozen}
    for step in steps.split():
        states.append(outcome(actions.get(step) or getattr(module, step)))
        note()
    return states


@pytest.mark.parametrize(
    "steps", ["freeze unfreeze", "freeze partial", "partial", "as_frozen", "eval as_frozen"]
)
def test_freezing_goes_through_the_same_states(same, steps):
    same(freezing, steps)


def test_a_second_freeze_makes_only_nemo_forget_what_was_trainable(stock):
    steps = "freeze freeze partial"
    assert stock(run_on, "nemo", freezing, steps)[-1] == (True, 0, None)
    assert run_on("neuraltypes", freezing, steps)[-1] == (True, 6, None)


def mode_of_a_child_after_as_frozen(nt):
    module = typed(nt)
    module.dropout = torch.nn.Dropout().eval()
    with module.as_frozen():
        pass
    return module.dropout.training


def test_as_frozen_makes_only_nemo_forget_the_mode_of_a_child(stock):
    assert stock(run_on, "nemo", mode_of_a_child_after_as_frozen)
    assert not run_on("neuraltypes", mode_of_a_child_after_as_frozen)


def accept_and_reject(nt):
    logits = nt.NeuralType("B", nt.LogitsType())
    module = typed(nt, {"x": logits}, {"y": nt.NeuralType("B", nt.ProbsType())})
    x = tagged(torch.zeros(2), logits)
    return outcome(module, x=x), outcome(module, x=module(x=x))


def test_importing_neuraltypes_leaves_unpatched_nemo_checking_by_itself(unpatched):
    assert unpatched(run_on, "nemo", accept_and_reject) == ("passes", "TypeError")


def cross_over():
    ours, theirs = load("neuraltypes"), load("nemo")
    from_ours, from_theirs = (
        tagged(torch.zeros(2), nt.NeuralType("B", nt.LogitsType())) for nt in (ours, theirs)
    )
    our_module, their_module = (
        typed(nt, {"x": nt.NeuralType("B", nt.LogitsType())}) for nt in (ours, theirs)
    )
    calls = (our_module, from_theirs), (their_module, from_ours), (their_module, from_ours.view_as(from_ours))
    return [outcome(module, x=x) for module, x in calls]


def test_without_the_patch_nemo_rejects_our_tags_and_we_ignore_its(unpatched):
    assert unpatched(cross_over) == ["passes", "TypeError", "passes"]
