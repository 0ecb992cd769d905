import io
import pickle
import re
import tarfile
import zipfile

import pytest
import torch
from models.networks import (
    CONFIG,
    MANIFEST,
    WEIGHTS,
    Child,
    Layer,
    Net,
    assert_same_weights,
    checkpoint,
    flipped,
    handmade,
    members_of,
    nemos_members,
    unpacked,
    write_tar,
)
from omegaconf import OmegaConf
from torch import nn

from neuraltypes import Model, NeuralModule, SaveRestoreConnector
from neuraltypes.models.describing import TensorInfo, describe_archive
from neuraltypes.models.errors import ArchiveError, ConfigError, WeightsMismatchError


@pytest.mark.parametrize(
    ("saved", "caller", "restored"),
    [
        (Child, Model, Child),
        (Child, NeuralModule, Child),
        (Child, Net, Child),
        (Net, Child, Child),
        (Net, Net, Net),
    ],
)
def test_a_restore_gives_the_saved_class_or_the_calling_subclass(saved, caller, restored, path):
    model = saved({"width": 2})
    model.save_to(path)
    again = caller.restore_from(str(path))
    assert type(again) is restored
    assert_same_weights(again, model)


def test_the_real_class_is_recorded_whatever_the_config_says(path):
    model = Child.from_config_dict({"target": "models.networks.Net", "width": 2})
    model.cfg = OmegaConf.create({"width": 2, "new": True, "target": "data.price"})
    model.save_to(path)
    again = Model.restore_from(path)
    assert (type(again), again.cfg) == (Child, model.cfg)


def test_a_subclass_that_a_base_built_by_keywords_is_recorded(path):
    class Wide(Layer):
        pass

    Layer(3).save_to(path)
    Wide.restore_from(path).save_to(path)
    assert describe_archive(path).config["_target_"].endswith("Wide")
    model = Wide(4)
    model._cfg = Layer(4).to_config_dict()
    model.save_to(path)
    assert describe_archive(path).config["_target_"].endswith("Wide")


def test_a_users_config_may_restore_a_model(model, path):
    config = {"_target_": "models.networks.Net.restore_from", "restore_path": path}
    assert_same_weights(NeuralModule.from_config_dict(config), model)


@pytest.mark.parametrize("old_name", ["__main__.Net", "moved_away.Net", "models.networks.old.Net"])
def test_a_class_that_has_moved_restores_itself(old_name, model, path):
    members = members_of(path)
    unpacked(path, members | {MANIFEST: members[MANIFEST].replace(b"models.networks.Net", old_name.encode())})
    assert_same_weights(Net.restore_from(path), model)
    with pytest.raises(ConfigError, match=r"cannot find .*override_config_path"):
        Layer.restore_from(path)
    assert type(Model.restore_from(path, {"target": "models.networks.Child", "width": 80})) is Child


def test_a_failing_constructor_is_not_replaced_by_another(path):
    with pytest.raises(KeyError, match="width"):
        Layer.restore_from(handmade(path, {"target": "models.networks.Net"}))


def recompressed(data):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return file.getvalue()


def rewritten(data, *, crcs=True, **options):
    torch.serialization.set_crc32_options(crcs)
    try:
        return checkpoint(torch.load(io.BytesIO(data)), **options)
    finally:
        torch.serialization.set_crc32_options(True)


FORMS = {
    "gzip": lambda path, m: write_tar(path, m, "w:gz"),
    "directory": unpacked,
    "dot-slash": lambda path, m: write_tar(path, {f"./{name}": data for name, data in m.items()}),
    "unknown members": lambda path, m: write_tar(path, {"._junk": b"x", "notes/a.txt": b""} | m),
    "whole run": lambda path, m: write_tar(
        path, {CONFIG: b"n: 80\nmodel: {width: '${n}'}", WEIGHTS: m[WEIGHTS]}
    ),
    "deflated": lambda path, m: write_tar(path, {CONFIG: m[CONFIG], WEIGHTS: recompressed(m[WEIGHTS])}),
    "no CRCs": lambda path, m: write_tar(
        path, {CONFIG: m[CONFIG], WEIGHTS: rewritten(m[WEIGHTS], crcs=False)}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_archive_loads(form, model, path):
    FORMS[form](path, members_of(path))
    assert_same_weights(Net.restore_from(path), model)


def test_weights_from_before_torch_1_6_load_wherever_torch_loads_them_safely(model, path):
    members = nemos_members(path)
    old = rewritten(members[WEIGHTS], _use_new_zipfile_serialization=False)
    write_tar(path, members | {WEIGHTS: old})
    try:
        torch.load(io.BytesIO(old), weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ArchiveError, match=r"from before torch 1\.6"):
            Net.restore_from(path)
    else:
        assert_same_weights(Net.restore_from(path), model)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("has_extra_state", [False, True])
def test_weights_in_a_pickle_protocol_that_torch_refuses_are_not_called_damaged(
    protocol, has_extra_state, path
):
    state = Layer().state_dict() | ({"_extra_state": {1, 2}} if has_extra_state else {})
    write_tar(path, {CONFIG: b"width: 2", WEIGHTS: checkpoint(state, pickle_protocol=protocol)})
    with pytest.raises(
        ArchiveError, match=f"written with pickle protocol {protocol}, which torch cannot load"
    ):
        Net.restore_from(path)


def test_a_sparse_member_is_named_with_the_way_out(path):
    entry = tarfile.TarInfo(WEIGHTS)
    entry.type = tarfile.GNUTYPE_SPARSE
    path.write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(ArchiveError, match=r"stored as a sparse file.*without --sparse") as caught:
        Net.restore_from(path)
    assert caught.type is ArchiveError


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_full_disk_while_unpacking_is_explained(mode, vocabulary, path):
    resource = pytest.importorskip("resource")
    vocabulary.write_text("word " * 4000)
    Net({"width": 80, "vocabulary": vocabulary}).save_to(path)
    write_tar(path, members_of(path), mode)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ArchiveError, match=r"no room in .* to unpack .*a model\.nemo.*TMPDIR"):
            Net.restore_from(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_the_progress_of_a_long_save_and_restore(is_terminal, any_path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    Net({"width": 80}).save_to(any_path)
    assert screen.getvalue() == ""
    monkeypatch.setattr("neuraltypes.archives.progress._LARGE", 0)
    Net({"width": 80}).save_to(any_path)
    Net.restore_from(any_path)
    assert re.findall(r"(\w+): +0%", screen.getvalue())[-2:] == ["Saving", "Restoring"] * is_terminal


@pytest.mark.parametrize("shard", ["mp_rank_00", "tp_rank_00_pp_rank_000"])
def test_a_model_parallel_archive_is_refused(shard, path):
    write_tar(path, {CONFIG: b"width: 2", f"{shard}/{WEIGHTS}": b""})
    with pytest.raises(ArchiveError, match="is model-parallel"):
        Net.restore_from(path)
    assert Net.restore_from(path, return_config=True) == {"width": 2}


@pytest.mark.parametrize("wrap", [lambda config: config, lambda config: {"model": config, "trainer": {}}])
@pytest.mark.parametrize("form", ["dict", "DictConfig", "file"])
def test_an_override_replaces_the_stored_config(form, wrap, tmp_path, path):
    Child({"width": 2, "old": 1}).save_to(path)
    config = wrap({"width": 2, "new": 1})
    OmegaConf.save(config, tmp_path / "new.yaml")
    override = {"dict": config, "DictConfig": OmegaConf.create(config), "file": tmp_path / "new.yaml"}[form]
    again = Model.restore_from(path, override)
    assert (type(again), again.cfg) == (Child, {"width": 2, "new": 1})


def test_weights_that_do_not_fit_name_the_archive_and_the_tensor(model, path):
    with pytest.raises(WeightsMismatchError, match=r"(?s)a model.nemo does not fit.*linear.weight"):
        Net.restore_from(path, {"width": 3})


def test_the_trainer_and_the_device_reach_the_model(model, path):
    trainer = object()
    again = Net.restore_from(path, map_location="meta", trainer=trainer)
    assert again.trainer is trainer
    assert again.linear.weight.is_meta


def test_a_connector_replaces_steps_and_stays_with_its_model(model, path):
    class Doubling(SaveRestoreConnector):
        def modify_state_dict(self, conf, state_dict):
            return {name: torch.from_numpy(value.numpy() * conf.width) for name, value in state_dict.items()}

        def save_to(self, model, save_path):
            super().save_to(model, save_path.with_suffix(".mine"))

    again = Net.restore_from(path, save_restore_connector=Doubling())
    assert torch.equal(again.linear.weight, model.linear.weight * 80)
    again.save_to(path)
    assert_same_weights(Net.restore_from(path.with_suffix(".mine")), again)


def test_a_class_with_its_own_config_methods_has_them_used(path):
    class Own(nn.Linear, Model):
        def to_config_dict(self):
            return {"shape": [self.in_features, self.out_features]}

        @classmethod
        def from_config_dict(cls, config, trainer=None):
            return cls(*config.shape)

    model = Own(2, 3, dtype=torch.float32)
    model.save_to(path)
    assert_same_weights(Own.restore_from(path), model)


def test_a_description_builds_nothing_and_reads_no_weights(path, vocabulary):
    type("Net", (Net,), {"__module__": "absent.networks"})({"width": 80, "vocabulary": vocabulary}).save_to(
        path
    )
    path.write_bytes(flipped(path.read_bytes(), 15_000))
    info = describe_archive(path)
    ((member, size),) = info.artifacts.items()
    assert (info.model_class, size) == ("absent.networks.Net", 7)
    assert info.config == {"width": 80, "vocabulary": f"nemo:{member}"}
    assert info.tensors["linear.weight"] == TensorInfo((80, 80), torch.float32)


def test_a_model_without_values_does_not_replace_an_archive(model, path):
    with pytest.raises(ArchiveError, match=r"linear\.weight is on the meta device"):
        Net({"width": 80}).to("meta").save_to(path)
    assert_same_weights(Net.restore_from(path), model)


class Compiling(NeuralModule):
    def __init__(self):
        super().__init__()
        self.early, self.late = torch.compile(nn.Linear(80, 80)), nn.BatchNorm1d(2)


def test_a_part_that_was_compiled_after_the_constructor_gets_its_weights(path):
    model = Compiling()
    model.late(torch.randn(4, 2))
    expected = model.state_dict()
    model.late = torch.compile(model.late)
    model.save_to(path)
    torch.testing.assert_close(Compiling.restore_from(path).state_dict(), expected, rtol=0, atol=0)


def test_overwriting_an_archive_leaves_a_restored_model_alone(model, path):
    again = Net.restore_from(path)
    path.write_bytes(bytes(100))
    assert_same_weights(again, model)
