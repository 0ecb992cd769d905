import json
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from neuraltypes.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The message of a command that could not run, which has to be its only output and one line."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1)
        return self.err.removeprefix("neuraltypes: error: ").rstrip()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory, and forgets what it imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def forget():
        for name, module in list(sys.modules.items()):
            spec = vars(module).get("__spec__") if isinstance(module, type(sys)) else None
            if spec and str(tmp_path) in f"{spec.origin} {spec.submodule_search_locations}":
                del sys.modules[name]

    def run(*arguments):
        status = main(arguments)
        forget()
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def write(run):
    def write(name, text=""):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text), encoding="utf-8")

    return write
