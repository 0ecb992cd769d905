import errno
import os
import sys

import pytest
import torch
from models.networks import (
    Net,
    assert_same_weights,
)

from neuraltypes.atomic_files import replacing
from neuraltypes.models.errors import ArchiveError


@pytest.fixture
def saved(any_path):
    model = Net({"width": 80})
    model.save_to(any_path)
    return model


def test_saving_makes_directories_and_keeps_links_and_modes(saved, any_path, tmp_path):
    model, path = saved, any_path
    model.save_to(tmp_path / "new" / "deeper" / path.name)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    link = path.with_stem("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    Net({"width": 3}).save_to(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, Net.restore_from(path).cfg["width"]) == (
        True,
        0o640,
        3,
    )
    with pytest.raises(FileExistsError, match="over a directory"):
        model.save_to(tmp_path / "new")


def test_a_failed_sync_leaves_the_old_file_whole(saved, any_path, monkeypatch):
    failures = [OSError(errno.EIO, "I/O error")]

    def fail_once(descriptor):  # as Linux does
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="I/O error"):
        Net({"width": 2100}).save_to(any_path)
    assert_same_weights(Net.restore_from(any_path), saved)
    assert list(any_path.parent.iterdir()) == [any_path]


def test_a_full_disk_or_a_kill_leaves_the_old_file_whole_and_the_next_save_clears_up(model, path, run_python):
    paths = [path, path.with_suffix(".safetensors")]
    model.save_to(paths[1])
    program = """
        import os, resource, signal, sys
        from models.networks import Net
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        model = Net({"width": 400})
        for path in sys.argv[1:]:
            try:
                model.save_to(path)
            except OSError as error:
                print(error.strerror, len(os.listdir(os.path.dirname(path))), flush=True)
        for path in sys.argv[1:]:
            if not os.fork():
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                model.save_to(path)
            print(signal.Signals(os.WTERMSIG(os.wait()[1])).name, flush=True)
    """
    printed = run_python(program, *paths, PYTHONPATH=os.pathsep.join(sys.path))
    assert printed.splitlines() == ["File too large 2"] * 2 + ["SIGXFSZ"] * 2
    assert len(list(path.parent.glob(".*.partial"))) == 2
    for each in paths:
        assert_same_weights(Net.restore_from(each), model)
        model.save_to(each)
    assert sorted(path.parent.iterdir()) == paths


def test_a_save_leaves_the_partial_files_of_live_saves_and_clears_old_ones_of_other_names(model, path):
    old, recent, foreign = (
        path.with_name(f".{name}.partial") for name in [f"a.{'0' * 12}", f"b.{'0' * 12}", "c"]
    )
    for file in old, recent, foreign:
        file.touch()
        os.utime(file, None if file is recent else (0, 0))
    with replacing(path) as live:
        model.save_to(path)
        assert set(map(str, path.parent.glob(".*"))) == {live.name, str(recent), str(foreign)}


def test_a_read_only_file_is_not_replaced(saved, any_path):
    any_path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        Net({"width": 3}).save_to(any_path)
    assert_same_weights(Net.restore_from(any_path), saved)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root may give a file away")
def test_the_owner_is_kept(saved, any_path):
    os.chown(any_path, 1234, 5678)
    saved.save_to(any_path)
    assert (any_path.stat().st_uid, any_path.stat().st_gid) == (1234, 5678)


class Note:
    pass


class Stateful(Net):
    state = 0

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("state", "message"), [({"note": Note()}, "holds a .*Note.*safe_globals"), ([lambda: 0], "cannot save")]
)
def test_state_that_could_not_be_restored_costs_neither_the_old_archive_nor_the_weights(
    state, message, any_path
):
    model = Stateful({"width": 2})
    model.save_to(any_path)
    before, model.state = any_path.read_bytes(), state
    with pytest.raises(
        ArchiveError, match=f"_extra_state could not be restored.*{message}.*weights are safe"
    ):
        model.save_to(any_path)
    assert any_path.read_bytes() == before
    beside, other = any_path.with_suffix(f".weights{any_path.suffix}"), Net({"width": 2})
    other.load_weights(beside)
    assert torch.equal(other.linear.weight, model.linear.weight)
    with pytest.raises(ArchiveError, match=r"no config.*load_weights"):
        Net.restore_from(beside)


def test_state_of_a_class_that_the_caller_allows_is_saved(any_path):
    model = Stateful({"width": 2})
    model.state = Note()
    with torch.serialization.safe_globals([Note]):
        model.save_to(any_path)
        assert type(Stateful.restore_from(any_path).state) is Note


def test_a_model_can_be_saved_while_python_exits(path, run_python):
    paths = [path, path.with_suffix(".safetensors")]
    program = """
        import atexit, sys
        from models.networks import Net
        for path in sys.argv[1:]:
            atexit.register(Net({"width": 1500}).save_to, path)
    """
    run_python(program, *paths, PYTHONPATH=os.pathsep.join(sys.path))
    assert [Net.restore_from(each).cfg["width"] for each in paths] == [1500, 1500]
