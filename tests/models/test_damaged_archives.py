import gzip
import json
import os
import random
import re
import tarfile

import pytest
import torch
from models.networks import (
    CONFIG,
    MANIFEST,
    WEIGHTS,
    Net,
    assert_same_weights,
    checkpoint,
    flipped,
    members_of,
    nemos_members,
    unpacked,
    write_tar,
)

from neuraltypes.models.errors import ArchiveError


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\n<!DOCTYPE html><html>" + b" " * 2000, "is a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: checkpoint({}), "bare torch.save checkpoint"),
        (lambda data: b"width: 2\n", "is not a .nemo archive"),
        (lambda data: data[:300], "cut short"),
        (lambda data: data[:1024], "cut short"),
        (lambda data: data[:20_000], "cut short"),
        (lambda data: flipped(data, 1030), "cut short or damaged"),
        (lambda data: gzip.compress(data)[:9000], "cut short"),
        (lambda data: flipped(gzip.compress(data), -6), "CRC check failed"),
        (lambda data: flipped(data, 15_000), "checksum does not match"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_what_is_wrong(damage, message, model, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ArchiveError, match=f"a model.nemo.*{message}"):
        Net.restore_from(path)


class Complete(Net):
    """Has every kind of member."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.register_buffer("table", torch.rand(4), persistent=False)
        self.register_buffer("wide", torch.rand(2, dtype=torch.complex128))


def test_every_flipped_bit_in_a_member_is_found(vocabulary, any_path):
    model = Complete({"width": 70, "vocabulary": vocabulary})
    model.save_to(any_path)
    data = any_path.read_bytes()
    if any_path.suffix == ".nemo":
        with tarfile.open(any_path) as tar:
            spans = [range(entry.offset_data, entry.offset_data + entry.size) for entry in tar]
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        unchecked = re.search(b'"format":"pt"', data).span()  # which only other programs read
        spans = [range(unchecked[0]), range(unchecked[1], end), range(end, len(data))]
    rng = random.Random(0)
    for position in (p for span in spans for p in [span[0], span[-1], *rng.choices(span, k=40)]):
        any_path.write_bytes(flipped(data, position))
        with pytest.raises(ArchiveError):
            Complete.restore_from(any_path)


@pytest.mark.parametrize("position", [0.2, 0.9])
def test_damage_is_found_in_an_archive_that_a_thread_helps_to_check(position, any_path):
    Net({"width": 1500, "part": {"_target_": "models.networks.Layer", "width": 1500}}).save_to(any_path)
    any_path.write_bytes(flipped(data := any_path.read_bytes(), int(position * len(data))))
    with pytest.raises(ArchiveError, match="checksum does not match"):
        Net.restore_from(any_path)


def test_an_archive_that_is_written_to_during_a_restore_is_refused(any_path):
    class Overwriting(Net):
        def __init__(self, cfg):
            super().__init__(cfg)
            os.utime(any_path, (0, 0))

    Net({"width": 80}).save_to(any_path)
    with pytest.raises(ArchiveError, match="changed while it was being read"):
        Overwriting.restore_from(any_path)


def test_an_unpacked_directory_may_be_edited(vocabulary, path):
    Net({"width": 2, "vocabulary": vocabulary, "name": "old"}).save_to(path)
    (words,) = unpacked(path).glob("*.txt")
    words.write_text("oui non")
    (path / CONFIG).write_text((path / CONFIG).read_text(encoding="utf-8").replace("old", "new"), "utf-8")
    torch.save(state := Net({"width": 2}).state_dict(), path / WEIGHTS)
    again = Net.restore_from(path)
    assert (again.words, again.cfg["name"]) == (["oui", "non"], "new")
    assert torch.equal(again.linear.weight, state["linear.weight"])


@pytest.mark.parametrize(
    "entry", [{"dtype": "load"}, {"stride": [1]}, {"offset": -4}, {"shape": "ab"}, {"tensor": []}, {"new": 1}]
)
def test_a_manifest_with_an_impossible_tensor_is_damaged(entry, model, path):
    manifest = json.loads((unpacked(path) / MANIFEST).read_text())
    manifest["tensors"]["linear.weight"] |= entry
    (path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ArchiveError, match=f"{MANIFEST} is damaged"):
        Net.restore_from(path)


def test_a_manifest_cannot_ask_for_far_more_memory_than_the_model_has(model, path):
    manifest = json.loads((unpacked(path) / MANIFEST).read_text())
    manifest["tensors"]["linear.weight"]["stride"] = [2**40, 1]
    (path / MANIFEST).write_text(json.dumps(manifest))
    assert_same_weights(Net.restore_from(path), model)


def test_no_flipped_bit_in_nemos_weights_changes_a_model(model, path):
    members = nemos_members(path)
    size = len(members[WEIGHTS])
    refused = 0
    for position in [*range(0, 1400, 7), size // 2, *range(size - 1500, size, 7)]:
        write_tar(path, members | {WEIGHTS: flipped(members[WEIGHTS], position)})
        try:
            assert_same_weights(Net.restore_from(path), model)  # padding, or a field that nothing reads
        except ArchiveError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {f"model/{name}": data for name, data in m.items()}, f"no {CONFIG}.*'model/{CONFIG}'"),
        (lambda m: {CONFIG: m[CONFIG]}, f"has no {WEIGHTS}"),
        (lambda m: m | {WEIGHTS: b""}, f"{WEIGHTS} is damaged"),
        (lambda m: {CONFIG: m[CONFIG], WEIGHTS: checkpoint([1])}, "holds a list, not a state dict"),
        (lambda m: m | {WEIGHTS: checkpoint(Net({"width": 80}).state_dict())}, "checksum does not match"),
        (
            lambda m: m | {CONFIG: m[CONFIG] + b"new: 1"},
            "If you have edited it, restore the unpacked directory",
        ),
        (lambda m: m | {MANIFEST: b"[1"}, f"{MANIFEST} is damaged"),
        (lambda m: m | {MANIFEST: json.dumps({"format_version": 3}).encode()}, "version 3.*upgrade"),
        (lambda m: m | dict.fromkeys(map(str, range(10_000)), b""), "more than 10,000 members"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_with_the_wrong_members_is_refused(change, message, model, path):
    with pytest.raises(ArchiveError, match=message):
        Net.restore_from(write_tar(path, change(members_of(path))))


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.REGTYPE])
@pytest.mark.parametrize("size", [2**50, 2**80, -512])
def test_an_absurd_header_is_damage(kind, size, path):
    entry = tarfile.TarInfo("a")
    entry.type, entry.size = kind, size
    path.write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(ArchiveError, match="damaged"):
        Net.restore_from(path)


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_a_config_past_the_limit_is_refused_from_its_header(encode, path):
    entry = tarfile.TarInfo(CONFIG)
    entry.size = 2**40
    path.write_bytes(encode(entry.tobuf(tarfile.GNU_FORMAT)))
    with pytest.raises(ArchiveError, match="the limit is 64 MiB"):
        Net.restore_from(path)


def test_a_missing_file_is_the_usual_error(path):
    with pytest.raises(FileNotFoundError, match=r"a model\.nemo"):
        Net.restore_from(path)
