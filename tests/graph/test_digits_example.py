import re
import runpy
from pathlib import Path


def test_the_classifier_learns_and_is_as_good_when_restored_and_exported(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"), run_name="__main__")
    printed = capsys.readouterr().out
    trained, restored, exported = map(float, re.findall(r"([\d.]+)%", printed))
    assert trained == restored == exported > 95
    assert "on a batch of 450" in printed
