import sys
from xml.etree import ElementTree

import pytest
import torch
from graph.flow.wiring import Sink, Source, Wired, through
from torch import nn

from neuraltypes import ElementType, LogitsType, LogprobsType, ProbsType, spec, trace

LOGITS, LOGPROBS = spec("B T V", LogitsType), spec("B T V", LogprobsType)
SVG, RED = "{http://www.w3.org/2000/svg}", "#cf222e"


class Layer(Source):
    def __init__(self, takes=LOGITS):
        super().__init__(LOGITS)
        self.input_types = {"x": takes}


def stack(depth, faulty=None):
    blocks = [nn.Sequential(Layer(LOGPROBS if at == faulty else LOGITS), nn.Dropout()) for at in range(depth)]
    return trace(nn.Sequential(*blocks), torch.rand(2, 3, 5))


def drawn(result, directory):
    result.save(directory / "flow.svg")
    return ElementTree.parse(directory / "flow.svg").getroot()


def texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


def groups(picture, kind):
    return picture.findall(f".//{SVG}g[@class='{kind}']")


def test_a_trace_prints_as_a_table_and_then_its_violations():
    result = through(LOGITS, torch.clone, LOGPROBS)
    assert str(result).splitlines()[:7] == [
        "from                   to              tensor                      checked",
        "Wired (input args[0])  source (x)      (2, 3, 5)                   nothing",
        "source (out)           sink (x)        (B=2, T=3, V=5) LogitsType  meaning  VIOLATION",
        "sink                   Wired (output)  ()                          nothing",
        "",
        "3 connections: 1 checked for meaning, 0 for shape only, 2 not at all. 1 violation.",
        "",
    ]
    assert str(result).endswith(str(result.violations[0]))


def test_the_picture_has_the_modules_the_types_and_the_fault_in_red(tmp_path):
    picture = drawn(through(LOGITS, torch.clone, LOGPROBS), tmp_path)
    assert ["source", "Source"] in map(texts, groups(picture, "node"))
    [red] = [edge for edge in groups(picture, "edge") if edge.find(f"{SVG}path").get("stroke") == RED]
    assert texts(red) == ["clone", "(B=2, T=3, V=5)", "LogitsType", "holds LogitsType, not LogprobsType"]


def test_a_deep_model_is_no_larger_than_a_shallow_one(tmp_path):
    shallow, deep = (drawn(stack(depth), tmp_path) for depth in (3, 24))
    assert len(groups(deep, "node")) == len(groups(shallow, "node")) == 4
    assert {"\N{MULTIPLICATION SIGN} 24", "0-23.0"} <= set(texts(deep))
    assert len(str(stack(24)).splitlines()) == len(str(stack(3)).splitlines())


def test_a_faulty_layer_is_not_folded_with_the_others(tmp_path):
    assert {"0-6.0", "7.0", "8-23.0"} <= set(texts(drawn(stack(24, faulty=7), tmp_path)))


def test_residual_blocks_are_folded_whole(tmp_path):
    def wiring(model, x):
        for block in model.blocks:
            x = x + block["attend"](x.tanh())
            x = x + block["feed"](x)
        return x

    blocks = nn.ModuleList(nn.ModuleDict({"attend": Layer(), "feed": Layer()}) for _ in range(24))
    picture = drawn(trace(Wired(wiring, blocks=blocks), torch.rand(2, 3, 5)), tmp_path)
    assert [text for text in texts(picture) if "blocks" in text] == ["blocks.0-23.attend", "blocks.0-23.feed"]


def test_a_loop_over_time_is_folded_around_the_folded_layers(tmp_path):
    def wiring(model, x):
        for _ in range(50):
            x = model.head(model.layers(x))
        return x

    model = Wired(
        wiring, layers=nn.Sequential(*(Layer() for _ in range(6))), head=Layer(spec("B T V", ProbsType))
    )
    result = trace(model, torch.rand(2, 3, 5))
    assert {"\N{MULTIPLICATION SIGN} 50", "\N{MULTIPLICATION SIGN} 6"} <= set(texts(drawn(result, tmp_path)))
    assert len(result.violations) == 50
    assert str(result).endswith("(50 times)")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *(
            (name, name)
            for name in ('<b>"a"</b> &amp; {c|d}', r"\N \G \l \\", "end\\", "<x>", "層:é", "a]]>--")
        ),
        ("line\nbreak\x00\x1b", r"line\nbreak\x00\x1b"),
    ],
)
def test_names_are_shown_and_never_interpreted(name, shown, tmp_path):
    odd = spec("B T V", type(name.replace("\x00", ""), (ElementType,), {}))
    model = Wired(lambda m, x: getattr(m, name)(m.source(x)), source=Source(odd), **{name: Sink(LOGITS)})
    result = trace(model, torch.rand(2, 3, 5))
    assert shown in texts(drawn(result, tmp_path))
    assert not any(tag in result._repr_html_() for tag in ("<b>", "<x>"))
    assert "\x1b" not in str(result)


@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")]
)
def test_the_suffix_chooses_the_format(name, start, tmp_path):
    stack(1).save(str(tmp_path / name))
    assert [path.read_bytes()[: len(start)] for path in tmp_path.iterdir()] == [start]


def test_an_unknown_suffix_is_refused_and_the_file_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        stack(1).save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_notebook_gets_the_picture_and_the_table():
    shown = stack(1)._repr_html_()
    assert shown.startswith("<svg") and "checked for meaning" in shown


@pytest.mark.parametrize(("missing", "advice"), [("package", r"neuraltypes\[graph\]"), ("program", "`dot`")])
def test_without_graphviz_saving_says_what_to_install(missing, advice, tmp_path, monkeypatch):
    if missing == "package":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((ModuleNotFoundError, FileNotFoundError), match=advice):
        stack(1).save(tmp_path / "flow.svg")
    assert stack(1)._repr_html_().startswith("<pre>from")
