"""Hugging Face's real client, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from models.networks import CONFIG, WEIGHTS, Net, members_of
from models.servers import Reply, serving
from workers import Worker

from neuraltypes import Model, NeuralModule
from neuraltypes.models.errors import DownloadError, UnknownModelError


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The client reads its settings at import, so it gets a process of its own."""
    home = tmp_path_factory.mktemp("hub")
    with serving() as server, closing(Worker()) as worker:
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def configure():
            for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
                del os.environ[name]
            os.environ.update(settings)

        worker(configure)
        yield server, worker, home


@pytest.fixture
def hub(shared):
    server, worker, home = shared
    shutil.rmtree(home / "hub", ignore_errors=True)
    server.replies.clear()
    server.otherwise = Reply(status=404, headers={"X-Error-Code": "EntryNotFound"})
    server.run = worker
    server.words = lambda **options: worker(lambda: Net.from_pretrained("team/tiny", **options).words)
    return server


def publish(hub, files):
    commit, tree = hashlib.sha1(repr(files).encode()).hexdigest(), []
    for name, body in files.items():
        oid = hashlib.sha1(body).hexdigest()
        tree.append({"type": "file", "path": name, "size": len(body), "oid": oid})
        for revision in "main", commit:
            reply = Reply(body, headers={"ETag": f'"{oid}"', "X-Repo-Commit": commit})
            hub.replies[f"/team/tiny/resolve/{revision}/{name}"] = reply
    hub.otherwise.headers["X-Repo-Commit"] = commit
    info = {"id": "team/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    hub.replies["/api/models/team/tiny/revision/main"] = Reply(json.dumps(info).encode())
    hub.replies[f"/api/models/team/tiny/tree/{commit}"] = Reply(json.dumps(tree).encode())


@pytest.fixture(params=["tiny.nemo", "exports/other.nemo", "model.safetensors", "snapshot"])
def files_with(request, vocabulary, path):
    def files(words):
        vocabulary.write_text(words)
        file = path.with_suffix(Path(request.param).suffix)
        Net({"width": 2, "vocabulary": vocabulary}).save_to(file)
        model = members_of(file) if request.param == "snapshot" else {request.param: file.read_bytes()}
        return {"README.md": b"# tiny"} | model

    return files


def refuse_weights(hub):
    for url, reply in hub.replies.items():
        if url.endswith((WEIGHTS, ".nemo", ".safetensors")):
            reply.status, reply.body = 403, b""


def test_a_model_is_fetched_cached_and_refreshed(hub, files_with):
    publish(hub, files_with("old"))
    assert hub.words() == ["old"]
    publish(hub, files_with("new"))
    hub.requests.clear()
    assert (hub.words(), hub.requests) == (["old"], [])
    assert hub.words(refresh_cache=True) == ["new"]
    assert hub.words() == ["new"]


def test_a_model_is_fetched_from_a_mirror_that_gives_no_reason_for_a_404(hub, files_with):
    publish(hub, files_with("mirrored"))
    hub.otherwise = Reply(status=404)
    assert hub.words() == ["mirrored"]


def test_a_download_that_failed_half_way_is_not_taken_for_the_model(hub, files_with):
    files = files_with("whole")
    publish(hub, files)
    refuse_weights(hub)
    with pytest.raises(DownloadError, match=r"cannot download team/tiny from Hugging Face: .*403"):
        hub.words()
    publish(hub, files)
    assert hub.words() == ["whole"]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("RepoNotFound", UnknownModelError, "has no model 'team/tiny'"),
        ("GatedRepo", DownloadError, "is gated"),
    ],
)
def test_a_repository_that_cannot_be_had_is_explained(code, error, message, hub):
    hub.otherwise = Reply(status=401, headers={"X-Error-Code": code})
    with pytest.raises(error, match=message):
        hub.words()


@pytest.mark.parametrize("failure", ["refused", "damaged"])
def test_a_refresh_that_fails_leaves_the_good_copy_in_use(failure, hub, files_with):
    publish(hub, files_with("old"))
    hub.words()
    new = files_with("new")
    if failure == "damaged":
        new = {name: body[:999] for name, body in new.items()}
    publish(hub, new)
    if failure == "refused":
        refuse_weights(hub)
    with pytest.raises((DownloadError, UnknownModelError)):
        hub.words(refresh_cache=True)
    hub.requests.clear()
    assert (hub.words(), hub.requests) == (["old"], [])


def in_another_program(hub, function, *args):
    def call():
        import huggingface_hub

        getattr(huggingface_hub, function)("team/tiny", *args)

    hub.run(call)


def test_a_config_that_another_program_has_cached_is_not_taken_for_the_model(hub, files_with):
    publish(hub, {CONFIG: b"width: 2"} | files_with("whole"))
    in_another_program(hub, "hf_hub_download", CONFIG)
    assert hub.words() == ["whole"]


def test_a_snapshot_that_another_program_has_downloaded_loads_without_the_hub(hub, files_with):
    publish(hub, files_with("whole"))
    in_another_program(hub, "snapshot_download")

    def offline():
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            return Net.from_pretrained("team/tiny").words

    assert hub.run(offline) == ["whole"]


def test_a_repository_with_several_archives_lists_them(hub):
    publish(hub, {"small.nemo": b"", "large.nemo": b""})
    with pytest.raises(UnknownModelError, match=r"several archives: large\.nemo, small\.nemo"):
        hub.words()


def test_a_repository_of_another_kind_is_not_downloaded(hub, shared):
    publish(hub, {"model.safetensors": safetensors.torch.save({"weight": torch.ones(2)})})
    with pytest.raises(UnknownModelError, match=rf"has no \.nemo archive, no {CONFIG}"):
        hub.words()
    assert not list(shared[2].rglob("blobs/*"))


@pytest.mark.parametrize("is_mixin_first", [True, False])
def test_a_model_beside_the_hubs_mixin_loads_what_that_has_saved(is_mixin_first, hub, tmp_path):
    def shared_class():
        from huggingface_hub import PyTorchModelHubMixin

        bases = [Model, PyTorchModelHubMixin]

        class Shared(NeuralModule, *(reversed(bases) if is_mixin_first else bases)):
            def __init__(self, width: int = 2):
                super().__init__()
                self.linear = torch.nn.Linear(width, width)

        return Shared

    def width(is_offline):
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline):
            model = shared_class().from_pretrained("team/tiny")
        return model.linear.in_features, model.training

    hub.run(lambda: shared_class()(3).save_pretrained(tmp_path))
    publish(hub, {file.name: file.read_bytes() for file in tmp_path.iterdir()})
    assert [hub.run(width, is_offline) for is_offline in (False, True)] == [(3, False)] * 2
