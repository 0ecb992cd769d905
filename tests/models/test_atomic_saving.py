import errno
import os
import sys

import pytest
from models.networks import (
    Net,
    assert_same_weights,
)


def test_saving_makes_directories_and_keeps_links_and_modes(model, path, tmp_path):
    model.save_to(tmp_path / "new" / "deeper" / "b.nemo")
    link = tmp_path / "latest.nemo"
    link.symlink_to(path)
    path.chmod(0o640)
    Net({"width": 3}).save_to(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, Net.restore_from(path).cfg.width) == (
        True,
        0o640,
        3,
    )
    with pytest.raises(FileExistsError, match="over a directory"):
        model.save_to(tmp_path / "new")


def test_a_failed_sync_leaves_the_old_file_whole(model, path, monkeypatch):
    failures = [OSError(errno.EIO, "I/O error")]

    def fail_once(descriptor):  # as Linux does
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="I/O error"):
        Net({"width": 2100}).save_to(path)
    assert_same_weights(Net.restore_from(path), model)


def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(model, path, run_python):
    program = """
        import os, resource, signal, sys
        from models.networks import Net
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        model = Net({"width": 400})
        try:
            model.save_to(sys.argv[1])
        except OSError as error:
            print(error.strerror, len(os.listdir(os.path.dirname(sys.argv[1]))), flush=True)
        if not os.fork():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            model.save_to(sys.argv[1])
        print(signal.Signals(os.WTERMSIG(os.wait()[1])).name)
    """
    printed = run_python(program, path, PYTHONPATH=os.pathsep.join(sys.path))
    assert printed == "File too large 1\nSIGXFSZ"
    assert_same_weights(Net.restore_from(path), model)
