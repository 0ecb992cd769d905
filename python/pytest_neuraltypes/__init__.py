"""The pytest plugin: `pytest --neuraltypes-packages=a,b` runs the tests under the import hook.

pytest loads it in every run. It lies outside the package `neuraltypes`, because importing that imports torch.
"""

import pytest

_FLAGS = {
    "plain": "also check the annotations that declare no array",
    "variables": "also check annotated local variables",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("neuraltypes")
    packages = "check the annotations in these packages, separated by commas"
    group.addoption("--neuraltypes-packages", metavar="a,b", help=packages)
    parser.addini("neuraltypes_packages", packages, type="args")
    for flag, description in _FLAGS.items():
        group.addoption(f"--neuraltypes-{flag}", action="store_true", help=description)
        parser.addini(f"neuraltypes_{flag}", description, type="bool")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Install the hook before any `conftest.py` can import the packages."""
    given = vars(early_config.known_args_namespace)
    packages = given["neuraltypes_packages"]
    if packages is None:
        packages = ",".join(early_config.getini("neuraltypes_packages"))
    if not packages:
        return

    from neuraltypes import install_import_hook

    flags = {
        flag: given[f"neuraltypes_{flag}"] or early_config.getini(f"neuraltypes_{flag}") for flag in _FLAGS
    }
    try:
        early_config.add_cleanup(install_import_hook(packages, **flags).uninstall)
    except ValueError as error:
        raise pytest.UsageError(f"--neuraltypes-packages: {error}") from None
