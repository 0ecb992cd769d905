"""Every archive that a release wrote opens in each later one. Never write these files again."""

from pathlib import Path

from models.networks import Child

from neuraltypes import Model
from neuraltypes.models.describing import describe_archive

STORED = Path(__file__).parent


def test_an_archive_of_format_version_1_opens():
    path = STORED / "0.1.0" / "format_version_1.nemo"
    model = Model.restore_from(path)
    assert (type(model), model.cfg.name, model.words) == (Child, "größe ${kept}", ["ja", "nein"])
    assert (model.part.width, Path(model.part.path).read_text()) == (1, "part")
    assert model.linear.weight.tolist() == [[0, 1], [2, 3]]
    assert describe_archive(path).format_version == 1
