import codecs
import json
from pathlib import Path
from pprint import pformat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.networks import CONFIG, MANIFEST, WEIGHTS, Layer, Net, checkpoint, handmade, write_tar
from omegaconf import OmegaConf

from neuraltypes import NeuralModule
from neuraltypes.models.errors import ConfigError

CLEAN = "width: 2\nname: größe 語 🙂\nrate: 1e-3\nfile: C:\\My Models\\a b.txt\nnote: |\n  two\n  lines\n"
VALUES = {
    "width": 2,
    "name": "größe 語 🙂",
    "rate": 0.001,
    "file": "C:\\My Models\\a b.txt",
    "note": "two\nlines\n",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my config.yaml"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"# a title\n\n---\n{CLEAN}...\n".encode(),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "UTF-16", "markers"],
)
def test_yaml_as_people_save_it_reads_like_a_clean_file(data, file, path):
    file.write_bytes(data)
    write_tar(path, {CONFIG: data, WEIGHTS: checkpoint(Layer().state_dict())})
    assert Net.from_config_file(file).cfg == Net.restore_from(path).cfg == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "a: [1e3, 1E-3, 1.5e3, -1_0e+2, 1., .5, .inf, 0x10, 010, 1_000, e3, 1e]",
        "a: [yes, No, on, y, n, ~, null, '', 2024-01-31, 2024-01-31 10:00:00]",
        "base: &base {x: 1, y: 2}\nmid: &mid {<<: *base, x: 3}\ntop: {<<: *mid, y: 4}",
        "a: {b: [5, {c: 6}]}\nd: ${a.b[1].c}\ne: ${a.b.0}\nf: ${a}\ng: ${f.b[0]}\nh: x${d}y${ e }",
        "a: {b: 1, c: '${.b}', d: ['${..b}', '${...width}']}",
        "a: 1\nb: ['\\${a}', '\\\\${a}', '\\\\\\${a}', 'a\\b', '$a {a}', '\\\\x${a}']",
        "a: {b: 1}\nk: b\nc: ['${a.${k}}', 'x${a[${k}]}y', '${${d}}']\nd: a.b",
        "a: {1: one, 2.5: two, false: three}\nb: ???",
        "a: {b: {c: 1}}\nd: ${[a].b}\ne: ${[a][b][c]}\nf: {g: '${..[d].c}'}",
        r"a: ['\???', '\\???', '????', 'x\???', '${.0}', '${.1}', 'x${.0}']",
    ],
)
def test_an_archives_config_reads_as_omegaconf_reads_it(text, path):
    text = f"width: 2\n{text}"
    ours = Net.restore_from(handmade(path, text), return_config=True)
    expected = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    # omegaconf's releases order the keys of a merge differently.
    assert pformat(OmegaConf.to_container(ours, resolve=True)) == pformat(expected)


@pytest.mark.parametrize(
    "text",
    ["a: {1: x}\nb: ${a.1}", "a: {1: x}\nb: ${a[1]}", "a: [w, x]\nb: ${a[-1]}", "a.c: x\nb: ${a\\.c}"],
)
def test_the_references_of_omegaconf_2_4_are_read_on_any_release(text, path):
    assert Net.restore_from(handmade(path, text), return_config=True).b == "x"


@pytest.mark.parametrize("text", ["\\???", "\\\\???"])
def test_format_version_1_had_no_escape_for_question_marks(text, path):
    manifest = {"format_version": 1, "class": "models.networks.Layer", "artifacts": {}}
    handmade(path, {"extra": text}, **{MANIFEST: json.dumps(manifest).encode()})
    assert Layer.restore_from(path).extra == text


def test_yaml_is_read_and_written_without_libyaml(run_python, file):
    file.write_text(CLEAN, encoding="utf-8")
    program = f"""
        import sys
        sys.modules["yaml._yaml"] = None
        import yaml
        from neuraltypes import ModelError, NeuralModule
        class Net(NeuralModule):
            def __init__(self, cfg):
                super().__init__()
                self.cfg = cfg
        net = Net.from_config_file({str(file)!r})
        net.cfg.texts = ["a\\x85b", "\\u2028", "\\xa0a", "1e3"]
        net.save_to({str(file)!r})
        assert Net.restore_from({str(file)!r}).cfg == net.cfg
        for data in b"a: 1\\nb: \\xf6", "a: é\\nb: \\0".encode(), b"a:\\n\\tb: 1":
            open({str(file)!r}, "wb").write(data)
            try:
                Net.from_config_file({str(file)!r})
            except ModelError as error:
                assert "line 2" in str(error), error
        print(yaml.__with_libyaml__, net.cfg.rate)
    """
    assert run_python(program) == "False 0.001"


def test_a_path_that_omegaconf_wrote_is_text(file):
    OmegaConf.save({"width": 2, "paths": [Path("/a/b c"), Path("d")]}, file)
    assert Net.from_config_file(file).cfg.paths == ["/a/b c", "d"]


TEXT = (
    st.text()
    | st.text("${}\\a ")
    | st.text("\\?")
    | st.sampled_from(["no", "1e3", "1_0", "~", "=", "<<", "1:30", "\x85", "\xa0a", ".5"])
)
SCALARS = TEXT.filter("???".__ne__) | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8))
def test_any_value_survives_a_config_file(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "config.yaml"
    Layer(extra=value).to_config_file(file)
    assert repr(Layer.from_config_file(file).extra) == repr(value)
    assert repr(OmegaConf.to_container(OmegaConf.load(file), resolve=True)["extra"]) == repr(value)


def test_a_large_vocabulary_survives_an_archive(path):
    words = [f"▁wört{index}" for index in range(50_000)] + [
        "no",
        "null",
        "1e3",
        "${",
        " ",
        "\n",
        "???",
        "nemo:",
    ]
    Layer(extra=words).save_to(path)
    assert Layer.restore_from(path).extra == words


@pytest.mark.parametrize(
    "text",
    [
        "_target_: models.networks.Layer\nwidth: 3",
        "size: 3\nmodel:\n  target: models.networks.Layer\n  width: ${size}",
    ],
)
def test_a_file_may_hold_the_model_or_a_whole_run(text, file):
    file.write_text(text)
    assert NeuralModule.from_config_file(str(file)).width == 3


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "line 1: .* holds nothing"),
        (b"- a", "line 1: .* holds a list"),
        (b"width:2", "line 1: .* holds a str"),
        (b"width: 2\nname: gr\xf6\xdfe", "line 2: .*UTF-8"),
        (b"width: 2\na:\n\tb: 1", "line 3: .*not tabs"),
        ("a:\n\xa0\xa0b: 1".encode(), "line 2: .*no-break space"),
        ("a:\xa01\nb: 2".encode(), "line 2: .*no-break space"),
        (b"```yaml\nwidth: 2\n```", "line 1: .*code fence"),
        (b"width: 2\nwidth: 3", "line 2: the key 'width' appears twice"),
        (b"width: 2\na: [1, 2\nb: 3", "line 3: .*from line 2"),
        (b'width: 2\na: "C:\\Users\\me"', "line 2: .*single quotes"),
        (b'width: 2\na: "C:\\models"', "line 2: .*single quotes"),
        (b"width: 2\n---\nwidth: 3", "line 2: .*another document"),
        (b"width: !!int two", "line 1: this is no int"),
        (b"width: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        (b"a: &a [*a]", "line 1: .*at most 2,000,000 values"),
        (LAUGHS.encode(), "line 19: .*at most 2,000,000 values"),
        (b"a: " + b"[" * 1_000_000, "line 1: .*nest"),
        (b"a:\n" + b"- " * 100, "line 2: .*at most 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_message_with_its_name_and_line(data, message, file, path):
    file.write_bytes(data)
    with pytest.raises(ConfigError, match=f"my config.yaml, {message}"):
        Net.from_config_file(file)
    with pytest.raises(ConfigError, match=f"a model.nemo: {CONFIG}, {message}"):
        Net.restore_from(write_tar(path, {CONFIG: data}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"a": "${b}"}, "a: it refers to b, which is not there"),
        (LAUGHS[: LAUGHS.index("a17:")], "expands past the limit"),
        ({"a": [0] * 1000, "b": ["${a}"] * 1000}, "expands past the limit"),
        ({"a": "${..b}", "b": 1}, "above the top"),
        ({"a": "${b.0}", "b": "text"}, "b.0, which is not there"),
        ({"a": "${b}", "b": "${a}"}, "go round in a circle"),
        ({"a": "${b", "b": 1}, "is no reference"),
        ({"a": "${" * 10_000}, "is no reference"),
        ({"a0": "x" * 2**20} | {f"a{n + 1}": f"${{a{n}}}" * 9 for n in range(9)}, "expands past the limit"),
        ({"a0": ""} | {f"a{n + 1}": f"${{a{n}}}" * 9 for n in range(9)}, "more than 100,000 references"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_references_that_cannot_be_resolved_are_refused(config, message, path):
    with pytest.raises(ConfigError, match=message):
        Net.restore_from(handmade(path, config))
