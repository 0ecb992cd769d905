import copy
import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from models.networks import CONFIG, Layer, Net, assert_same_weights, handmade, members_of
from torch import nn

from neuraltypes import FileIO, NeuralModule
from neuraltypes.models.errors import ArchiveError, UntrustedError

MEMBER = f"{'0' * 32}_words.txt"


def text_of(path):
    return Path(path).read_text(encoding="utf-8")


def test_an_artifact_is_packed_and_restored_under_its_own_name(vocabulary, path, monkeypatch):
    monkeypatch.chdir(vocabulary.parent)
    model = Net({"width": 2, "vocabulary": vocabulary.name})
    monkeypatch.chdir(path.parent)
    model.save_to(path)
    vocabulary.unlink()
    again = Net.restore_from(path)
    assert (model.path, model.cfg["vocabulary"]) == (str(vocabulary), vocabulary.name)
    assert (again.words, Path(again.path).name) == (["ja", "nein"], vocabulary.name)


def test_an_archive_holds_no_local_path_of_an_artifact(vocabulary, path):
    Net({"width": 2, "vocabulary": vocabulary}).save_to(path)
    assert b"my files" not in path.read_bytes()


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_saving_again_needs_neither_the_source_nor_the_first_model(duplicate, vocabulary, path):
    Net({"width": 2, "vocabulary": vocabulary}).save_to(path)
    first = members_of(path)
    model = duplicate(Net.restore_from(path))
    vocabulary.unlink()
    path.unlink()
    gc.collect()
    model.save_to(path)
    assert Net.restore_from(path).words == ["ja", "nein"]
    assert (members_of(path).keys(), members_of(path)[CONFIG]) == (first.keys(), first[CONFIG])


def test_unpacked_files_live_exactly_as_long_as_the_model(vocabulary, path):
    Net({"width": 2, "part": {"_target_": "models.networks.Layer", "vocabulary": vocabulary}}).save_to(path)
    part = Net.restore_from(path).part
    gc.collect()
    file = Path(part.path)
    assert text_of(file) == "ja nein"
    del part
    gc.collect()
    assert not file.exists()


def test_a_model_built_from_a_restored_ones_config_outlives_it(vocabulary, path):
    Net({"width": 2, "vocabulary": vocabulary}).save_to(path)
    first = Net.restore_from(path)
    second = Net(first.cfg)
    del first
    gc.collect()
    second.save_to(path)
    assert Net.restore_from(path).words == ["ja", "nein"]


class Pair(NeuralModule):
    """Its parts' files have the same name, and are not in its config."""

    def __init__(self, root):
        super().__init__()
        self.parts = nn.ModuleList(Layer(vocabulary=Path(root, side, "words.txt")) for side in "ab")
        self.own = self.register_artifact("licence.file", f"{root}/a/words.txt")


def test_a_path_that_the_constructor_works_out_finds_its_packed_file(tmp_path, path):
    files = [tmp_path / side / "words.txt" for side in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text(file.parent.name)
    Pair(tmp_path).save_to(path)
    for file in files:
        file.write_text("changed since")
    Pair.restore_from(path).save_to(path)
    again = Pair.restore_from(path)
    assert [text_of(file) for file in (again.parts[0].path, again.parts[1].path, again.own)] == [
        "a",
        "b",
        "a",
    ]


@pytest.mark.parametrize("owner", [lambda model: model, lambda model: model.part], ids=["model", "part"])
def test_registering_again_replaces_the_file(owner, vocabulary, tmp_path, path):
    part = {"_target_": "models.networks.Layer", "vocabulary": vocabulary}
    Net({"width": 2, "vocabulary": vocabulary, "part": part}).save_to(path)
    model = Net.restore_from(path)
    (tmp_path / "new.txt").write_text("new")
    owner(model).register_artifact("vocabulary", tmp_path / "new.txt")
    model.save_to(path)
    again = Net.restore_from(path)
    assert text_of(owner(again).path) == "new"
    assert {text_of(again.path), text_of(again.part.path)} == {"new", "ja nein"}


def test_text_that_equals_a_path_is_left_alone(vocabulary, path):
    config = {"width": 2, "vocabulary": str(vocabulary), "words": [str(vocabulary)], "image": "nemo:24.01"}
    Net(config).save_to(path)
    again = Net.restore_from(path).cfg
    assert (again["words"], again["image"]) == (config["words"], "nemo:24.01")


def test_a_file_that_nothing_registers_is_saved_again(path):
    model = Net.restore_from(handmade(path, {"width": 2, "notes": f"nemo:{MEMBER}"}, **{MEMBER: b"kept"}))
    model.save_to(path)
    again = Net.restore_from(path)
    assert text_of(again.cfg.notes) == "kept"


def test_an_early_archive_has_its_file_under_the_bare_name(path):
    handmade(path, {"width": 2, "vocabulary": "/gone/words.txt"}, **{"words.txt": b"early"})
    assert Net.restore_from(path).words == ["early"]


def test_an_override_may_name_packed_and_local_files(vocabulary, path):
    handmade(path, {"width": 2, "vocabulary": f"nemo:{MEMBER}"}, **{MEMBER: b"packed"})
    config = Net.restore_from(path, return_config=True)
    assert Net.restore_from(path, config).words == ["packed"]
    config.vocabulary = str(vocabulary)
    assert Net.restore_from(path, config).words == ["ja", "nein"]


@pytest.mark.parametrize(
    "spelling", ["{absolute}", "{name}", "nemo:{absolute}", "nemo:../{name}", "nemo:C:\\a"]
)
def test_an_archive_cannot_name_a_local_file(spelling, vocabulary, path, monkeypatch):
    monkeypatch.chdir(vocabulary.parent)
    handmade(path, {"width": 2, "vocabulary": spelling.format(absolute=vocabulary, name=vocabulary.name)})
    with pytest.raises(UntrustedError, match="outside the archive"):
        Net.restore_from(path)


class Shipped(NeuralModule):
    """Finds its file in a directory: the one that it is given, or else the one that it is installed in."""

    home = None

    def __init__(self, vocabulary=None):
        super().__init__()
        self.path = self.register_artifact("vocabulary", Path(vocabulary or self.home, "wörter.txt"))


def test_a_file_beside_the_code_is_found_on_another_machine(vocabulary, path, monkeypatch):
    monkeypatch.setattr(Shipped, "home", vocabulary.parent)
    Shipped().save_to(path)
    monkeypatch.setattr(Shipped, "home", path.parent / "elsewhere")
    assert text_of(Shipped.restore_from(path).path) == "ja nein"


def test_a_key_that_holds_the_files_directory_keeps_it(vocabulary, tmp_path, path):
    Shipped(vocabulary.parent).save_to(path)
    vocabulary.unlink()
    Shipped.restore_from(path).save_to(path)
    assert text_of(Shipped.restore_from(path).path) == "ja nein"
    override = {"vocabulary": tmp_path}
    with pytest.raises(ArchiveError, match="lacks the file"):
        Shipped.restore_from(path, override)
    (tmp_path / vocabulary.name).write_text("mine")
    assert text_of(Shipped.restore_from(path, override).path) == "mine"


def test_the_training_config_overrides_an_archive_that_holds_the_same_path(path):
    config = {"width": 2, "vocabulary": "/gone/words.txt"}
    assert Net.restore_from(handmade(path, config, **{MEMBER: b"packed"}), config).words == ["packed"]


class Tokenizer(FileIO):
    def __init__(self, file):
        self.text = text_of(self.register_artifact("file", file))


class Reader(NeuralModule):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.others = Tokenizer(first), {"en": Tokenizer(second)}


def test_a_part_that_is_no_module_has_its_files_packed(vocabulary, tmp_path, path):
    (tmp_path / "en.txt").write_text("yes")
    Reader(vocabulary, tmp_path / "en.txt").save_to(path)
    vocabulary.unlink()
    Reader.restore_from(path).save_to(path)
    again = Reader.restore_from(path)
    assert (again.first.text, again.others["en"].text) == ("ja nein", "yes")


def test_a_file_registered_after_the_constructor_lasts_until_it_is_replaced(vocabulary, tmp_path, path):
    model = Layer()
    model.register_artifact("notes", vocabulary)
    model.save_to(path)
    vocabulary.unlink()
    Layer.restore_from(path).save_to(path)
    again = Layer.restore_from(path)
    assert text_of(again.register_artifact("notes", vocabulary)) == "ja nein"
    (tmp_path / "new.txt").write_text("new")
    again.register_artifact("notes", tmp_path / "new.txt")
    again.save_to(path)
    assert b"ja nein" not in members_of(path).values()


def test_a_name_that_the_locale_lacks_is_restored_and_saved_again(vocabulary, path):
    Net({"width": 2, "vocabulary": vocabulary}).save_to(path)
    before = members_of(path).keys()
    program = (
        "import sys; from models.networks import Net; Net.restore_from(sys.argv[1]).save_to(sys.argv[1])"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, path]
    subprocess.run(command, env=os.environ | locale, cwd=Path(__file__).parents[1], check=True)
    assert members_of(path).keys() == before


def test_a_missing_artifact_is_named(vocabulary, path):
    with pytest.raises(ArchiveError, match=f"lacks the file 'nemo:{MEMBER}'"):
        Net.restore_from(handmade(path, {"width": 2, "vocabulary": f"nemo:{MEMBER}"}))
    with pytest.raises(FileNotFoundError, match="vocabulary must be a file"):
        Layer(vocabulary=vocabulary.parent)
    assert Layer().register_artifact("optional", "absent.txt", verify_src_exists=False) is None


def rewrite_keeping_size_and_time(file):
    status = file.stat()
    file.write_text("nein ja")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [rewrite_keeping_size_and_time, Path.unlink])
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_artifact_is_packed_as_it_was_when_it_was_registered(duplicate, change, vocabulary, any_path):
    model = Net({"width": 2, "vocabulary": vocabulary})
    change(vocabulary)
    duplicate(model).save_to(any_path)
    again = Net.restore_from(any_path)
    change(Path(again.path))  # as a cleaner of temporary files may
    again.save_to(any_path)
    assert Net.restore_from(any_path).words == ["ja", "nein"]


@pytest.mark.parametrize("change", [rewrite_keeping_size_and_time, Path.unlink])
def test_a_change_to_a_large_artifact_costs_neither_the_old_archive_nor_the_weights(
    change, vocabulary, any_path, monkeypatch
):
    monkeypatch.setattr("neuraltypes.models.artifacts.MAX_COPIED_BYTES", 3)
    model = Net({"width": 2, "vocabulary": vocabulary})
    vocabulary.touch()
    model.save_to(any_path)
    change(vocabulary)
    model.linear.reset_parameters()
    with pytest.raises(ArchiveError, match=r"wörter\.txt has .* since it was registered.*a model\.weights"):
        model.save_to(any_path)
    again = Net.restore_from(any_path)
    assert again.words == ["ja", "nein"]
    again.load_weights(any_path.with_suffix(f".weights{any_path.suffix}"))
    assert_same_weights(again, model)


@pytest.mark.parametrize("text", ["nemo:/x", "nemo:../x", f"nemo:{CONFIG}"])
def test_text_that_looks_like_a_members_name_stays_text(text, path):
    Layer(extra=text).save_to(path)
    assert Layer.restore_from(path).extra == text


def test_text_that_is_the_name_of_a_packed_file_stays_text(vocabulary, any_path):
    Layer(vocabulary=vocabulary).save_to(any_path)
    text = Layer.restore_from(any_path, return_config=True).vocabulary
    Layer(extra=[text], vocabulary=vocabulary).save_to(any_path)
    again = Layer.restore_from(any_path)
    assert (text[:5], again.extra, Path(again.path).read_bytes()) == (
        "nemo:",
        [text],
        vocabulary.read_bytes(),
    )
