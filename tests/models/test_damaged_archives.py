import gzip
import json
import tarfile

import pytest
from models.networks import (
    CONFIG,
    MANIFEST,
    WEIGHTS,
    Net,
    assert_same_weights,
    checkpoint,
    flipped,
    members_of,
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


def test_no_flipped_bit_in_the_weights_changes_a_model(model, path):
    members = members_of(path)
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
        (lambda m: m | {WEIGHTS: checkpoint([1])}, "holds a list, not a state dict"),
        (lambda m: m | {MANIFEST: b"[1"}, f"{MANIFEST} is damaged"),
        (lambda m: m | {MANIFEST: json.dumps({"format_version": 2}).encode()}, "version 2.*upgrade"),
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
