"""What the distributions hold."""

import sysconfig
import tarfile
import zipfile
from pathlib import PurePosixPath


def test_the_wheel_holds_the_package_with_its_types_and_nothing_else(wheel, checkout):
    source = checkout / "python"
    modules = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    others = {"py.typed", "_native.pyi", f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"}
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert files == modules | {f"neuraltypes/{name}" for name in others}


def test_the_sdist_holds_the_sources_tests_and_manual_and_no_litter(sdist):
    with tarfile.open(sdist) as archive:
        paths = [PurePosixPath(name) for name in archive.getnames()]
    folders = {path.parts[1] for path in paths if len(path.parts) > 2}
    assert folders == {"benchmarks", "csrc", "docs", "examples", "python", "tests"}
    assert not [path for path in paths if path.stem == "litter"]
