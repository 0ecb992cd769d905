import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")

TRAINING = """
import sys
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 6):
    print("step", step)
    if "--forget" not in sys.argv:
        optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    try:
        optimizer.step()
    except Exception:
        pass
"""

TWO_HEADS = """
import torch

class Model(torch.nn.ModuleList):
    def forward(self, x, task):
        return self[task](x)

model = Model(torch.nn.Linear(4, 1) for _ in range(2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4), task=0).mean().backward()
    optimizer.step()
"""

SURROUNDINGS = """
import pickle, sys

class Local: ...

pickle.dumps(Local())
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0], __doc__)
"""


@pytest.fixture(autouse=True)
def _script(write):
    write("train.py", TRAINING)


def test_a_sound_script_keeps_its_output_and_gets_a_summary(run):
    ran = run("run", "train.py")
    assert (ran.status, ran.out) == (0, "".join(f"step {step}\n" for step in range(1, 6)))
    assert ran.err.endswith("0 findings. Watched 3 of 5 optimizer steps.\n")


def test_a_finding_gives_the_status_1(run):
    ran = run("run", "train.py", "--forget")
    assert ran.status == 1
    assert "hint      call optimizer.zero_grad()" in ran.err and "train.py:13" in ran.err
    assert run("run", "--ignore", "stale gradient@train.py:13", "train.py", "--forget").status == 0


@pytest.mark.parametrize(("options", "status"), [(["--steps", "3"], 0), ([], 1)])
def test_a_head_that_has_not_had_its_turn_is_reported_only_if_the_script_ends(run, write, options, status):
    write("heads.py", TWO_HEADS)
    assert run("run", *options, "heads.py").status == status


def test_json_has_stdout_to_itself(run):
    ran = run("run", "--json", "train.py", "--forget")
    assert (ran.status, ran.json["ok"], ran.json["steps"], ran.json["script_status"]) == (1, False, 5, 0)
    assert [finding["rule"] for finding in ran.json["findings"]] == ["stale gradient"]
    assert "step 5" in ran.err


@pytest.mark.parametrize("steps", [1, 4])
def test_steps_stops_the_script_early(run, steps):
    ran = run("run", "--steps", str(steps), "train.py")
    assert (ran.status, ran.out.splitlines()[-1]) == (0, f"step {steps}")


def test_a_script_may_watch_by_itself(run, write):
    write("own.py", "import neuraltypes\nwith neuraltypes.watch():\n    import train")
    ran = run("run", "--json", "--steps", "2", "own.py", "--forget")
    assert (ran.status, ran.json["steps"], len(ran.json["findings"])) == (1, 2, 1)


@pytest.mark.parametrize(
    "target",
    [["tools/show.py"], ["-m", "tools.show"], ["-m", "tools"], ["tools"]],
    ids=" ".join,
)
def test_a_script_has_the_surroundings_that_python_gives_it(run, write, target):
    for name in "show", "__main__":
        write(f"tools/{name}.py", SURROUNDINGS)
    command = [*target, "--json", "-m", "--", "--st", "a b", "--help"]
    assert run("run", *command).out == subprocess.check_output([sys.executable, *command], text=True)


@pytest.mark.parametrize(
    ("ending", "status", "shown"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{}", line 2'),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("def", 1, "SyntaxError"),
    ],
)
def test_a_scripts_own_ending_is_kept_and_the_summary_follows(run, write, tmp_path, ending, status, shown):
    write("ends.py", f"import sys\n{ending}")
    ran = run("run", "ends.py")
    assert ran.status == status
    assert shown.format(tmp_path / "ends.py") in ran.err
    assert ran.err.endswith("optimizer steps.\n")
    assert run("run", "--json", "ends.py").json["ok"] == (status == 0)


def test_exiting_with_0_does_not_hide_a_finding(run, write):
    write("ends.py", "import train, sys\nsys.exit(0)")
    assert run("run", "ends.py", "--forget").status == 1


def test_packages_get_the_import_hook(run, write):
    source = """
        from typing import Annotated
        from neuraltypes import spec
        from torch import Tensor
        def pool(x: Annotated[Tensor, spec("B T")]): ...
    """
    write("pooling.py", source)
    write("uses.py", "import pooling, torch\npooling.pool(torch.zeros(3))")
    assert run("run", "uses.py").status == 0
    ran = run("run", "--packages", "pooling,other", "uses.py")
    assert ran.status == 1
    assert "NeuralTypeError: pool: input 'x'" in ran.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "run needs a script"),
        (["missing.py"], "missing.py: No such file or directory"),
        (["-m", "missing.module"], "there is no module named 'missing.module'"),
        (["--steps", "0", "train.py"], "'0' is not a positive whole number"),
        (["--ignore", "stale", "train.py"], "there is no rule 'stale'"),
        (["--packages", "a b", "train.py"], "'a b' is not the name of a package"),
    ],
)
def test_a_bad_command_is_refused_in_one_line(run, arguments, message):
    assert message in run("run", *arguments).error


def test_a_script_stays_the_main_module_until_the_process_ends(write):
    source = """
        import atexit, pickle
        class Local: ...
        atexit.register(lambda: print("pickled", len(pickle.dumps(Local())) > 0))
        log = open("log.txt", "w")
        log.write("never closed")
    """
    write("late.py", source)
    command = [sys.executable, "-m", "neuraltypes", "run", "--json", "-m", "late"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout)["ok"]
    assert "pickled True" in ran.stderr
    assert Path("log.txt").read_text() == "never closed"


def test_each_rank_reports_under_torchrun():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    ours = ["-m", "neuraltypes", "run", "--json", "train.py"]
    printed = subprocess.check_output([*launcher, *ours], text=True)
    reports = sorted(
        (each["rank"], each["steps"], each["ok"]) for each in map(json.loads, printed.splitlines())
    )
    assert reports == [(0, 5, True), (1, 5, True)]
