from concurrent.futures import ThreadPoolExecutor

import pytest
from probes import FAIL, PASS, assert_verdict, returning, tag_of, tagged, taking
from torch import zeros

from neuraltypes import LogitsType, NeuralType, ProbsType, is_typecheck_enabled, spec, typecheck

LOGITS = NeuralType("BT", LogitsType())
consume = taking(LOGITS)
mistagged, misshapen = tagged(NeuralType("BT", ProbsType())), zeros(2)


@pytest.mark.parametrize(
    ("set_enabled", "disable"),
    [
        (typecheck.set_typecheck_enabled, typecheck.disable_checks),
        (typecheck.set_semantic_check_enabled, typecheck.disable_semantic_checks),
    ],
    ids=["all", "semantic"],
)
class TestEitherSwitch:
    def test_it_goes_off_and_on(self, set_enabled, disable):
        assert_verdict(FAIL, consume, mistagged)
        set_enabled(enabled=False)
        assert_verdict(PASS, consume, mistagged)
        set_enabled()
        assert_verdict(FAIL, consume, mistagged)

    def test_a_block_ends_even_on_an_error(self, set_enabled, disable):
        with pytest.raises(ZeroDivisionError), disable():
            assert_verdict(PASS, consume, mistagged)
            raise ZeroDivisionError
        assert_verdict(FAIL, consume, mistagged)

    def test_it_decorates_a_function(self, set_enabled, disable):
        assert_verdict(PASS, disable()(consume), mistagged)
        assert_verdict(FAIL, consume, mistagged)

    @pytest.mark.parametrize("exits", [(1, 0), (0, 1)], ids=["nested", "overlapping"])
    @pytest.mark.parametrize("before", [True, False])
    def test_the_state_from_before_returns_at_the_last_exit(self, set_enabled, disable, exits, before):
        set_enabled(before)
        blocks = [disable(), disable()]
        for block in blocks:
            block.__enter__()
        blocks[exits[0]].__exit__(None, None, None)
        try:
            assert_verdict(PASS, consume, mistagged)
        finally:
            blocks[exits[1]].__exit__(None, None, None)
        assert_verdict(not before, consume, mistagged)

    def test_it_reaches_other_threads(self, set_enabled, disable):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_verdict, FAIL, consume, mistagged).result()
            with disable():
                pool.submit(assert_verdict, PASS, consume, mistagged).result()


def test_is_typecheck_enabled_reports_the_main_switch():
    with typecheck.disable_checks():
        assert is_typecheck_enabled() is False
    with typecheck.disable_semantic_checks():
        assert is_typecheck_enabled() is True


def test_with_checks_off_nothing_is_checked_or_tagged():
    with typecheck.disable_checks():
        assert_verdict(PASS, consume, misshapen)
        assert tag_of(returning(zeros(2, 2), {"y": LOGITS})()) is None


def test_with_semantic_checks_off_shapes_are_checked_and_outputs_tagged():
    with typecheck.disable_semantic_checks():
        assert_verdict(FAIL, consume, misshapen)
        assert_verdict(FAIL, taking(spec("B T", dtype="int")), zeros(2, 2))
        assert_verdict(PASS, taking(spec("T B")), mistagged)
        assert tag_of(returning(zeros(2, 2), {"y": LOGITS})()) == LOGITS


def test_a_function_decorated_while_checks_are_off_is_checked_later():
    with typecheck.disable_checks():
        late = taking(LOGITS)
        late(misshapen)
    assert_verdict(FAIL, late, misshapen)


def test_with_wrapping_off_the_decorator_returns_the_function():
    def function(x):
        return None

    typecheck.enable_wrapping(False)
    assert typecheck(function) is function
    assert typecheck(input_types={"x": LOGITS})(function) is function
    assert_verdict(PASS, consume, misshapen)

    typecheck.enable_wrapping()
    assert_verdict(FAIL, consume, misshapen)
    assert_verdict(FAIL, typecheck(input_types={"x": LOGITS})(function), misshapen)
