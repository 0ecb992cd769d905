"""Builds the distributions from the working tree, and installs them in environments outside it."""

import importlib.metadata
import subprocess
import sys

import pytest
from install.environments import Environment
from manual import ROOT

LITTER = [
    "litter.nemo",
    "lightning_logs/litter.ckpt",
    "python/neuraltypes/litter.so",
    "python/neuraltypes/__pycache__/litter.pyc",
]


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory):
    """Makes an environment that holds only torch, which is installed once, in the release that runs here."""
    shared = Environment.create(tmp_path_factory.mktemp("torch"))
    release = importlib.metadata.version("torch").partition("+")[0]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", shared.path("scripts") / "python"]
    subprocess.run([*uv, f"torch=={release}"], cwd=ROOT, check=True)  # uv links it from its cache.
    return lambda: Environment.create(tmp_path_factory.mktemp("environment"), sharing=shared)


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    environment = Environment.create(tmp_path_factory.mktemp("builder"))
    environment.install("build")
    return environment


@pytest.fixture(scope="session")
def sdist(builder, checkout):
    builder.run("python", "-m", "build", "--sdist", "-o", "dist", checkout)
    (path,) = builder.directory.glob("dist/*.tar.gz")
    return path


@pytest.fixture(scope="session")
def wheel(builder, checkout):
    builder.run("python", "-m", "build", "--wheel", "-o", "dist", checkout, NEURALTYPES_BACKEND="native")
    (path,) = builder.directory.glob("dist/*.whl")
    return path


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A repository whose one commit is the working tree, so that what is not yet committed is tested too."""
    path = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={path}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email="]
    subprocess.run(["git", "init", "--quiet", "--bare", path], check=True)
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message=test"], cwd=ROOT, check=True)
    return path


@pytest.fixture(scope="session")
def checkout(repository, tmp_path_factory):
    """A clone that somebody has worked in."""
    path = tmp_path_factory.mktemp("checkout")
    subprocess.run(["git", "clone", "--quiet", repository, path], check=True)
    for name in LITTER:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).touch()
    return path


@pytest.fixture(scope="session")
def git_url(repository):
    return f"git+{repository.as_uri()}"
