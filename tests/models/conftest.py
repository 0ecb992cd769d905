import pytest
from models.networks import Net


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.nemo"


@pytest.fixture
def model(path):
    """Saved at `path`, with one weight large enough to be read straight into place."""
    model = Net({"width": 80})
    model.save_to(path)
    return model


@pytest.fixture
def vocabulary(tmp_path):
    file = tmp_path / "my files" / "wörter.txt"
    file.parent.mkdir()
    file.write_text("ja nein", encoding="utf-8")
    return file


@pytest.fixture(params=[".nemo", ".safetensors"])
def any_path(request, path):
    """A path for each of the formats."""
    return path.with_suffix(request.param)
