import importlib
import sys
import textwrap

import pytest

from neuraltypes import install_import_hook

HEAD = """\
import contextlib, dataclasses, functools, typing, torch, neuraltypes as nt
from jaxtyping import Float, jaxtyped
from torch import Tensor, nn
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module of the package `lab`, which can then be imported."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source, name="lab/nets.py", head=HEAD):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        (path.parent / "__init__.py").touch()
        path.write_text(head + textwrap.dedent(source))
        importlib.invalidate_caches()
        return path

    yield write
    forget()


def forget():
    for name in [name for name in sys.modules if name.startswith("lab")]:
        del sys.modules[name]


@pytest.fixture
def load():
    """Imports a module afresh, under the hook unless `hook` is false."""

    def load(name="lab.nets", hook=True, **options):
        forget()
        with install_import_hook(["lab"] * hook, **options):
            return importlib.import_module(name)

    return load


@pytest.fixture
def hooked(write, load):
    def hooked(source, **options):
        write(source)
        return load(**options)

    return hooked
