import dataclasses
import hashlib
import os
import sys
import time
from pathlib import Path

import pytest
from models.networks import Child, Net, assert_same_weights
from models.servers import Reply, serving
from torch import nn

from neuraltypes import Model, NeuralModule, PretrainedModelInfo
from neuraltypes.models.errors import DownloadError, UnknownModelError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURALTYPES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(model, path):
    with serving() as server:
        server.replies["/tiny.nemo"] = Reply(path.read_bytes())
        yield server


def zoo(*listed):
    return type("Zoo", (Net,), {"list_available_models": classmethod(lambda cls: list(listed))})


def tiny(server, **fields):
    return PretrainedModelInfo("tiny_en", "A tiny model", f"{server.url}/tiny.nemo", **fields)


def cached_files(cache):
    return [file for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock"]


def test_a_model_is_downloaded_once_with_progress_and_then_needs_no_network(server, model, capsys):
    cls = zoo(tiny(server, aliases=["tiny"]))
    first = cls.from_pretrained("tiny_en")
    assert type(first) is cls
    assert "100%" in capsys.readouterr().err
    server.replies.clear()
    assert_same_weights(cls.from_pretrained("tiny"), model)
    assert (len(server.requests), cls.get_available_model_names()) == (1, ["tiny_en"])


def test_the_listed_class_and_the_options_are_used(server, path):
    cls, trainer = zoo(tiny(server, class_=Child)), object()
    model = cls.from_pretrained("tiny_en", override_config_path={"width": 80, "a": 1}, trainer=trainer)
    assert (type(model), model.cfg["a"], model.trainer) == (Child, 1, trainer)
    assert cls.from_pretrained("tiny_en", return_config=True) == {"width": 80}
    assert Path(cls.from_pretrained("tiny_en", return_model_file=True)).read_bytes() == path.read_bytes()


def test_a_location_may_be_a_path(model, path):
    info = PretrainedModelInfo("team/local", "", str(path))
    assert_same_weights(zoo(info).from_pretrained("team/local"), model)


def test_a_refresh_downloads_again_and_a_failed_one_keeps_the_cache(server, path):
    cls = zoo(tiny(server))
    cls.from_pretrained("tiny_en")
    Net({"width": 3}).save_to(path)
    server.replies["/tiny.nemo"] = Reply(path.read_bytes())
    assert cls.from_pretrained("tiny_en").cfg["width"] == 80
    assert cls.from_pretrained("tiny_en", refresh_cache=True).cfg["width"] == 3
    server.replies.clear()
    with pytest.raises(DownloadError, match="404"):
        cls.from_pretrained("tiny_en", refresh_cache=True)
    assert cls.from_pretrained("tiny_en").cfg["width"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: {"cut_at": 9000}, "Connection broken"),
        (lambda body: {"cut_at": 9000, "has_length": False}, "the reply is cut short"),
        (lambda body: {"body": b"<html>Log in</html>"}, "the reply is a web page"),
        (lambda body: {"body": body[:15_000] + bytes(99) + body[15_099:]}, "checksum does not match"),
        (lambda body: {"status": 403}, "403"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_leaves_nothing_behind(change, message, server, model, cache):
    cls, good = zoo(tiny(server)), server.replies["/tiny.nemo"]
    server.replies["/tiny.nemo"] = dataclasses.replace(good, **change(good.body))
    with pytest.raises(DownloadError, match=f"cannot download tiny_en from {server.url}.*{message}"):
        cls.from_pretrained("tiny_en")
    assert cached_files(cache) == []
    server.replies["/tiny.nemo"] = good
    assert_same_weights(cls.from_pretrained("tiny_en"), model)


def test_a_download_must_match_its_digest_whatever_is_cached(server, model, path):
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert_same_weights(zoo(tiny(server, sha256=digest.upper())).from_pretrained("tiny_en"), model)
    with pytest.raises(DownloadError, match=f"has the sha256 {digest}, not the listed 000"):
        zoo(tiny(server, sha256="0" * 64)).from_pretrained("tiny_en")
    with pytest.raises(ValueError, match="64 hexadecimal digits"):
        tiny(server, sha256="abc")


def test_eight_processes_share_one_download_even_if_the_first_try_breaks_off(server, cache, run_python):
    good = server.replies["/tiny.nemo"]

    def slowly():
        time.sleep(0.4)
        return good if len(server.requests) > 1 else dataclasses.replace(good, cut_at=9000)

    server.replies["/tiny.nemo"] = slowly
    program = """
        import multiprocessing, sys
        import neuraltypes.models.connector, neuraltypes.models.downloads
        from models.networks import Net
        from neuraltypes import ModelError, PretrainedModelInfo

        Net.list_available_models = lambda: [PretrainedModelInfo("tiny", "", sys.argv[1])]
        context = multiprocessing.get_context("fork")
        together = context.Barrier(8)

        def fetch(_):
            together.wait()
            try:
                return Net.from_pretrained("tiny").cfg["width"]
            except ModelError:
                return 0

        with context.Pool(8) as pool:
            print(sorted(pool.map(fetch, range(8), chunksize=1)))
    """
    printed = run_python(program, tiny(server).location, PYTHONPATH=os.pathsep.join(sys.path))
    assert printed == str([0] + [80] * 7)
    assert (len(server.requests), len(cached_files(cache))) == (2, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tiny-en", "Did you mean 'tiny_en' or 'tiny_de'"),
        ("other", "It lists 'tiny_en', 'tiny_de'"),
        ("runs/tiny.nemo", "use restore_from"),
    ],
)
def test_an_unknown_name_gets_the_near_matches(name, message):
    cls = zoo(*(PretrainedModelInfo(listed, "", "") for listed in ["tiny_en", "tiny_de"]))
    with pytest.raises(UnknownModelError, match=f"Zoo has no pretrained model '{name}'.*{message}"):
        cls.from_pretrained(name)


def test_a_model_lists_nothing_by_default():
    assert Model.get_available_model_names() == []
    with pytest.raises(FileNotFoundError, match="lists none"):
        Model.from_pretrained("tiny")


def test_equality_hash_and_order_agree():
    a, also_a = PretrainedModelInfo("a", "one", "y"), PretrainedModelInfo("a", "two", "y", Net, ["x"])
    elsewhere, b = PretrainedModelInfo("a", "", "z"), PretrainedModelInfo("b", "", "y")
    assert (a, hash(a)) == (also_a, hash(also_a))
    assert a <= also_a <= a < elsewhere < b
    assert sorted({b, elsewhere, also_a, a}) == [a, elsewhere, b]


def test_a_pretrained_model_is_in_evaluation_mode_and_takes_arguments(path):
    class Dropping(Net):
        def __init__(self, cfg, rate=0.5):
            super().__init__(cfg)
            self.drop = nn.Dropout(rate)

        @classmethod
        def list_available_models(cls):
            return [PretrainedModelInfo("local", "", str(path))]

    Net({"width": 2}).save_to(path)
    model = Dropping.from_pretrained("local", arguments={"rate": 0.25})
    assert (model.training, model.drop.training, model.drop.p) == (False, False, 0.25)
    assert model.linear.weight.requires_grad
    with pytest.raises(TypeError, match="unexpected keyword argument 'revision'"):
        Dropping.from_pretrained("local", revision="main")


def test_a_server_that_stays_silent_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr("neuraltypes.models.downloads._TIMEOUT_SECONDS", 0.05)
    server.replies["/tiny.nemo"] = lambda: time.sleep(0.5) or Reply()
    with pytest.raises(DownloadError, match="timed out"):
        zoo(tiny(server)).from_pretrained("tiny_en")


def test_a_directory_goes_to_the_hubs_mixin_if_that_is_a_later_base(tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Shared(NeuralModule, Model, PyTorchModelHubMixin):
        def __init__(self, width: int = 2):
            super().__init__()
            self.linear = nn.Linear(width, width)

    model = Shared(3)
    model.save_pretrained(tmp_path / "folder")
    assert_same_weights(Shared.from_pretrained(tmp_path / "folder"), model)
