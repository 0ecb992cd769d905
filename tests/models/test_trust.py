import tarfile

import pytest
from models.networks import CONFIG, Layer, Net, handmade, members_of, write_tar
from torch import serialization

from neuraltypes.models.errors import UntrustedError


def special(kind):
    entry = tarfile.TarInfo("words.txt")
    entry.type, entry.linkname = kind, CONFIG
    return entry


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize(
    "member",
    [
        "../a",
        "a/../../b",
        "/a",
        "..\\a",
        "C:/a",
        *map(special, [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]),
    ],
)
def test_a_member_that_leads_outside_is_refused(member, mode, path):
    write_tar(path, members_of(handmade(path, {"width": 2})) | {member: b""}, mode)
    with pytest.raises(UntrustedError, match=r"points outside|is a link"):
        Net.restore_from(path)


def test_a_link_in_an_unpacked_directory_is_refused(path, vocabulary):
    path.mkdir()
    (path / "words.txt").symlink_to(vocabulary)
    with pytest.raises(UntrustedError, match=r"'words\.txt' is a link"):
        Net.restore_from(path)


class Note:
    pass


def test_weights_hold_no_objects_but_those_that_the_caller_allows(path):
    handmade(path, {"width": 2}, Layer().state_dict() | {"note": Note()})
    with pytest.raises(UntrustedError, match=r"holds a .*Note.*safe_globals"):
        Net.restore_from(path, strict=False)
    with serialization.safe_globals([Note]):
        assert Net.restore_from(path, strict=False).cfg.width == 2
