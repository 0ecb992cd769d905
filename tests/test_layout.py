from collections import Counter
from pathlib import Path

import neuraltypes


def test_no_two_modules_share_a_name():
    names = Counter(path.stem for path in Path(neuraltypes.__file__).parent.rglob("*.py"))
    # Stored pickles name both connectors, so neither can move.
    assert {name for name, count in names.items() if count > 1} == {"__init__", "connector"}
