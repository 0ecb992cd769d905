"""Every declaration in NeMo's collections, and every pair of the types in them, under both libraries."""

import itertools
from collections import ChainMap
from contextlib import suppress

import pytest
import torch
from peers.libraries import outcome, run_on, tagged, typed
from peers.nemo_survey import RAISES, classes, declarations, decorator_of, stand_in


@pytest.fixture(scope="module")
def declared(stock, patched):
    theirs, ours = (call.result() for call in [nemo.start(declarations) for nemo in (stock, patched)])
    return theirs, ours


@pytest.fixture(scope="module")
def types(declared):
    found = {port[1] for ports in declared[0].values() if isinstance(ports, list) for port in ports}
    assert len(found) > 90
    return sorted(found, key=repr)


def test_every_declaration_reads_the_same(declared):
    theirs, ours = declared
    assert ours == theirs
    assert (
        len({key[:2] for key, ports in ours.items() if isinstance(ports, list) and isinstance(key[2], int)})
        > 400
    )


def test_only_three_properties_cannot_be_read_and_nemo_cannot_either(declared):
    failing = {name.rpartition(".")[2] for (name, *_), ports in declared[0].items() if ports == RAISES}
    assert failing == {"LhotseSpeechToTextBpeEOUDataset", "AudioToMultiLabelDataset", "TemporalPredictor"}


def verdicts(nt, types):
    """For each port and tag, the comparison and whether a tensor of the tag's rank gets through the port."""
    found = {}
    built = [(described, described.build(nt)) for described in types]
    tensors = [tagged(torch.zeros([1] * len(tag.axes or ())), tag) for _, tag in built]
    for port, port_type in built:
        module = typed(nt, {"x": port_type}, body=id)
        for (tag, tag_type), tensor in zip(built, tensors, strict=True):
            found[port, tag] = port_type.compare(tag_type).name, outcome(module, x=tensor) == "passes"
    return found


def test_pairs_of_types_differ_only_where_the_tag_says_nothing(stock, patched, types):
    theirs, ours = (nemo(run_on, "nemo", verdicts, types) for nemo in (stock, patched))
    reasons = set()
    for (port, tag), (comparison, passes) in theirs.items():
        assert ours[port, tag][0] == comparison, (port, tag)
        if ours[port, tag][1] != passes:
            assert not passes, f"a false alarm for {tag} into {port}"
            # What the tag leaves unsaid is taken on trust, and NeMo must accept the rest.
            void, shapeless = tag.elements == "VoidType", tag.axes is None
            assert void or shapeless, (port, tag)
            trusted = port if void else tag
            trusted = trusted._replace(axes=port.axes if shapeless else tag.axes)
            assert stock(run_on, "nemo", verdicts, [port, trusted])[port, trusted][1], (port, tag)
            reasons.add("void elements" if void else "no axes")
    assert reasons == {"void elements", "no axes"}


def properties_that_run_at_every_call():
    from neuraltypes.checking.declarations.properties import Attribute, freeze, learn
    from neuraltypes.checking.plan import ABSENT

    always_run = {}
    for (name, cls), side, setting in itertools.product(classes().items(), Attribute, (0, 1)):
        if side.value in vars(cls) and ".asr." in name:
            instance = stand_in(cls, setting)
            type(instance).__getattr__ = lambda *_, setting=setting: setting  # A literal, as real flags are.
            with suppress(AttributeError, TypeError, ValueError):  # Some need more than a flag.
                freeze(declared := getattr(instance, side.value))
                always_run[name, side.value, setting] = learn(instance, [side], [declared]).sides[0] is ABSENT
    return always_run


def test_the_properties_of_the_asr_collection_are_learnt(patched):
    always_run = patched(properties_that_run_at_every_call)
    assert len({key[:2] for key in always_run}) > 150
    assert [key for key, runs in always_run.items() if runs] == []


def planning_errors():
    from neuraltypes.checking.site import plan_of

    return {
        f"{cls.__name__}.{name}": outcome(plan_of, getattr(stand_in(cls, 0), name))
        for cls in classes().values()
        for name, member in ChainMap(*map(vars, cls.__mro__)).items()
        if decorator_of(member)
        # These keep their dicts in attributes that `__init__` sets.
        and cls.__name__ not in ("FastPitchModel", "T5G2PModel")
    }


def test_the_ports_of_every_checked_method_fit_its_signature(patched):
    found = patched(planning_errors)
    assert len(found) > 250
    assert {name: error for name, error in found.items() if error != "passes"} == {}
