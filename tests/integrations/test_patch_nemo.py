"""When `patch_nemo` acts, on a skeleton of NeMo. The tests in `tests/peers` use the real one."""

import pytest

SKELETON = {
    "__init__.py": "",
    "core/__init__.py": "from nemo.core.classes.common import Model, Typing, typecheck",
    "core/classes/common.py": """
from abc import ABC
from nemo.core.neural_types import elements
class Typing(ABC): ...
class Model(Typing): ...
class typecheck: ...
""",
    "core/neural_types/elements.py": """
from abc import ABC
class ElementType(ABC): ...
class LogitsType(ElementType): ...
class FutureType(LogitsType):
    def __init__(self): super().__init__()
class LaterFutureType(FutureType): ...
""",
}


@pytest.fixture
def run(run_python, tmp_path):
    for name, source in SKELETON.items():
        path = tmp_path / "nemo" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
    return lambda source: run_python(source, PYTHONPATH=str(tmp_path)).splitlines()


def test_it_imports_no_nemo_and_a_second_call_does_nothing(run):
    source = """
        import sys, neuraltypes, neuraltypes.integrations.nemo
        neuraltypes.patch_nemo()
        neuraltypes.patch_nemo()
        print("nemo" in sys.modules)
        from nemo.core import Model, typecheck
        neuraltypes.patch_nemo()
        print(typecheck is neuraltypes.typecheck, isinstance(Model(), neuraltypes.Typing))
    """
    assert run(source) == ["False", "True True"]


def test_a_late_call_says_so_each_time_and_changes_nothing(run):
    source = """
        import neuraltypes, nemo.core
        for _ in range(2):
            try:
                neuraltypes.patch_nemo()
            except RuntimeError as error:
                print("too late" in str(error), nemo.core.classes.common.typecheck is neuraltypes.typecheck)
    """
    assert run(source) == ["True False"] * 2


def test_an_element_type_that_we_lack_joins_our_hierarchy(run):
    source = """
        import nemo  # The top package alone defines nothing that is replaced.
        from neuraltypes import LogitsType, NeuralType, patch_nemo
        patch_nemo()
        from nemo.core.neural_types.elements import LaterFutureType
        print(NeuralType("B", LogitsType()).compare(NeuralType("B", LaterFutureType())).name)
    """
    assert run(source) == ["GREATER"]
