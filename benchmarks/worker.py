"""A pytest process that runs `measuring.py`, one job at a time, and sleeps while the others measure."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from benchmarks.contenders import Contender
from benchmarks.results import Result

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest", "benchmarks/measuring.py"]
OPTIONS = ["-qq", "--tb=short", "--disable-warnings", "--benchmark-quiet"]


class Worker:
    def __init__(
        self, environment: Mapping[str, str], jobs: list[tuple[str, Contender]], report: Path
    ) -> None:
        self._jobs = {(name, contender.name): contender for name, contender in jobs}
        self._report, self._log = report, report.with_suffix(".log")
        self._turns, theirs = socket.socketpair()
        report.touch()
        work = {"BENCHMARK_JOBS": json.dumps([*self._jobs]), "BENCHMARK_TURNS": str(theirs.fileno())}
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*PYTEST, *OPTIONS, f"--benchmark-json={report}"],
                cwd=ROOT,
                env={**os.environ, **environment, **work, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdout=log,
            )

    def wait(self) -> None:
        """Return when the process waits for its next turn, or has ended."""
        with suppress(ConnectionError):
            self._turns.recv(1)

    def measure_next(self) -> None:
        with suppress(ConnectionError):
            self._turns.send(b".")
        self.wait()

    def results(self) -> Iterator[tuple[str, Contender, Result]]:
        self._turns.close()
        if self._process.wait():
            print(self._log.read_text())
        for entry in json.loads(self._report.read_text() or "{}").get("benchmarks", []):
            name, who = entry["params"]["name"], entry["params"]["who"]
            if entry["extra_info"]:
                yield name, self._jobs[name, who], Result(**entry["extra_info"])
