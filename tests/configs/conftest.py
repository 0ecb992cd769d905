import sys

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.nemo"


@pytest.fixture
def vocabulary(tmp_path):
    file = tmp_path / "my files" / "wörter.txt"
    file.parent.mkdir()
    file.write_text("ja nein", encoding="utf-8")
    return file


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module that can be imported, under a name that starts with `plugin`."""
    root = tmp_path / "site"
    root.mkdir()

    def write(name, source=""):
        file = root / f"{name.replace('.', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source, encoding="utf-8")
        monkeypatch.syspath_prepend(root)

    yield write
    for name in [name for name in sys.modules if name.startswith("plugin")]:
        del sys.modules[name]
