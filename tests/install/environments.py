"""A virtual environment, used from a directory of its own as from a user's shell."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

# These would let the checkout, or the settings of the test run, into the environment.
INHERITED = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NEURALTYPES"))
}


@dataclass(frozen=True)
class Environment:
    directory: Path

    @classmethod
    def create(cls, directory, sharing=None):
        """An empty environment, which also sees the packages of `sharing`."""
        environment = cls(directory)
        venv.create(directory / "venv", symlinks=True)
        if sharing:
            (environment.path("purelib") / "shared.pth").write_text(f"{sharing.path('purelib')}\n")
        return environment

    def path(self, name):
        return Path(sysconfig.get_path(name, "posix_prefix", {"base": self.directory / "venv"}))

    def run(self, program, *arguments, status=0, **variables):
        """Run one of the environment's programs, which must exit with `status` unless that is None."""
        result = subprocess.run(
            [self.path("scripts") / program, *arguments],
            cwd=self.directory,
            env=INHERITED | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def install(self, *arguments, **options):
        """The pip is the one beside the tests. Its path is absolute, so `run` takes it as it is."""
        python = self.path("scripts") / "python"
        return self.run(sys.executable, "-m", "pip", "--python", python, "install", *arguments, **options)
