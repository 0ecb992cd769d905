"""Values and threads that misbehave in the middle of a check get an answer, never a crash or a hang."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, annotated, assert_verdict, rejection, returning, tagged, taking
from torch import Tensor, zeros

from neuraltypes import (
    AudioSignal,
    ElementType,
    LogitsType,
    NeuralModule,
    NeuralType,
    NeuralTypeError,
    ProbsType,
    is_typecheck_enabled,
    spec,
    typecheck,
)

Vector = Annotated[Tensor, spec("n")]


class Array:
    """Runs `action` whenever its shape is read."""

    dtype = torch.float32

    def __init__(self, action=lambda: None, shape=(2,)):
        self.action, self.claimed = action, shape

    @property
    def shape(self):
        self.action()
        return self.claimed


def tensor_that(action):
    class Active(Tensor):
        @property
        def shape(self):
            action()
            return (2,)

    return zeros(2).as_subclass(Active)


def raising(error):
    def action(*_):
        raise error

    return action


def returning_vectors(value):
    return returning(value, {"y": [spec("n")]})()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit, MemoryError])
class TestAnExceptionReachesTheCaller:
    @pytest.mark.parametrize("make", [Array, tensor_that])
    @pytest.mark.parametrize("call", [taking([spec("n")]), returning_vectors], ids=["input", "output"])
    def test_from_a_shape(self, error, make, call):
        with pytest.raises(error):
            call([zeros(2), make(raising(error))])
        call([zeros(2)])

    def test_from_a_property(self, error):
        class Broken(NeuralModule):
            input_types = property(raising(error))
            forward = typecheck(lambda self, x: x)

        with pytest.raises(error):
            Broken()(zeros(2))

    def test_from_comparing_elements(self, error):
        class Touchy:
            __eq__ = __ne__ = raising(error)
            __hash__ = object.__hash__

        port, tag = (NeuralType("B", AudioSignal(Touchy())) for _ in range(2))
        with pytest.raises(error):
            taking(port)(tagged(tag))

    def test_from_the_function(self, error):
        with pytest.raises(error):
            typecheck(input_types={"x": spec("n")})(lambda x: raising(error)())(zeros(2))


def test_an_interrupt_that_comes_once_is_not_swallowed_by_a_second_look():
    errors = [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        taking(spec("n"))(Array(lambda: errors and raising(errors.pop())()))


@pytest.mark.parametrize(
    ("shape", "verdict"),
    [
        ([2], PASS),
        (range(2, 3), PASS),
        ((2.0,), PASS),
        ((None,), PASS),
        ((2**64 + 2,), FAIL),
        ((-2,), FAIL),
        (("2",), FAIL),
        ((2,) * 100_000, FAIL),
        (2, FAIL),
        (None, FAIL),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_shape_is_taken_at_its_word(shape, verdict):
    assert_verdict(verdict, taking(spec("2")), Array(shape=shape))


def test_a_subclass_that_lies_is_believed_by_both_walks():
    class Liar(Tensor):
        shape = (7, 7)

    assert_verdict(PASS, taking(spec("7 7")), zeros(1).as_subclass(Liar))
    assert_verdict(FAIL, taking(spec("1")), zeros(1).as_subclass(Liar))


def test_an_object_that_poses_as_a_list_is_walked_as_one():
    class Poser:
        __class__ = list

        def __len__(self):
            return 1

        def __iter__(self):
            yield zeros(2, 2)

    assert_verdict(FAIL, taking([NeuralType("B")]), Poser())


def test_a_check_inside_a_check_has_bindings_of_its_own():
    consume = taking([spec("n")])
    nested = Array(lambda: consume([zeros(5), zeros(5)]))
    assert_verdict(PASS, consume, [zeros(2), nested, zeros(2)])
    assert_verdict(FAIL, consume, [zeros(2), nested, zeros(5)])


def test_a_check_that_re_enters_for_ever_is_a_recursion_error():
    consume = taking(spec("n"))
    endless = Array(lambda: consume(endless))
    with pytest.raises(RecursionError):
        consume(endless)


def test_a_plan_that_is_forgotten_during_its_call_still_checks_the_result():
    class Resampler(NeuralModule):
        rate = 0

        @property
        def output_types(self):
            return {"y": NeuralType("B", AudioSignal(self.rate))}

        @typecheck
        def forward(self, others):
            for self.rate in others:
                self(())
            return zeros(2)

    assert Resampler()(range(1, 2200)).neural_type == NeuralType("B", AudioSignal(0))


LIST_CHANGES = {
    "cleared": list.clear,
    "grown": lambda items: items.extend(zeros(2) for _ in range(100)),
    "replaced": lambda items: items.__setitem__(slice(None), [zeros(2) for _ in items]),
}
DICT_CHANGES = {
    "cleared": dict.clear,
    "grown": lambda items: items.update({object(): zeros(2) for _ in range(100)}),
    "replaced": lambda items: items.update({key: zeros(2) for key in items}),
}


@pytest.mark.parametrize("call", [taking([spec("n")]), returning_vectors], ids=["input", "output"])
@pytest.mark.parametrize("change", LIST_CHANGES.values(), ids=LIST_CHANGES)
def test_a_list_may_change_while_it_is_walked(change, call):
    def changing(*last):
        items = [zeros(2), Array(lambda: change(items)), *(zeros(2) for _ in range(40))]
        return [items, *last]

    call(*changing())
    assert rejection(taking([[spec("2")]]), changing([zeros(3)])).path == "x[1][0]"


@pytest.mark.parametrize("change", DICT_CHANGES.values(), ids=DICT_CHANGES)
def test_a_dict_may_change_while_it_is_walked(change):
    items = {"a": zeros(2), "b": Array(lambda: change(items)), "c": zeros(2)}
    assert (
        rejection(annotated(dict[object, Vector], Annotated[Tensor, spec("2")]), items, zeros(3)).port == "y"
    )


def test_a_tensor_may_be_resized_by_a_lookup_on_its_own_axis():
    class Owner:
        @property
        def width(self):
            x.resize_([1] * 20)  # Frees the sizes that the tensor had.
            return 2

    x = zeros([2] * 8)
    annotated(Annotated[Tensor, spec("{y.width} 2 2 2 2 2 2 2")])(x, Owner())
    assert x.ndim == 20


def test_a_tag_may_be_removed_while_it_is_compared():
    class Remover(ElementType):
        def compare(self, second):
            vars(x).clear()
            return super().compare(second)

    class Child(Remover):
        pass

    x = tagged(NeuralType("B", Child()))
    assert_verdict(PASS, taking(NeuralType("B", Remover())), x)
    assert vars(x) == {}


def test_an_inference_tensor_whose_storage_was_freed_is_not_read():
    with torch.inference_mode():
        x = tagged(NeuralType("B", LogitsType()), 1_000_000)
        x.untyped_storage().resize_(0)
        assert_verdict(PASS, taking(NeuralType("B", ProbsType())), x)


@pytest.mark.parametrize("leaf", [[zeros(2)], []], ids=["tensor", "empty"])
def test_a_list_shared_a_billion_times_over_is_refused(leaf):
    nest = leaf
    for _ in range(9):
        nest = [nest] * 10
    assert "limit of 4,000,000" in str(rejection(taking(NeuralType("B"), ignore_collections=True), nest))


def test_a_union_that_doubles_the_work_at_each_level_is_refused():
    annotation, nest = Vector, zeros(2, 2)
    for _ in range(12):
        annotation, nest = list[annotation] | tuple[annotation, ...], [nest]
    assert_verdict(FAIL, annotated(annotation), nest)


HUGE = 2**62


@pytest.mark.parametrize(
    ("shape", "sizes", "verdict"),
    [
        ("a a*a", (HUGE, 0), FAIL),  # In 64 bits, the product is 0.
        ("a a+a+a+a+1", (HUGE, 1), FAIL),
        ("a a*a//a", (HUGE, HUGE), PASS),
        ("a a+1", (2**53, 2**53), FAIL),  # As doubles, the two are equal.
        ("a a**a", (HUGE, 0), FAIL),
        ("a 2**a", (64, 0), FAIL),
        (f"a {2**64}", (1, 0), FAIL),
        ("a 1//a", (0, 0), FAIL),
        ("a 1/a", (0, 0), FAIL),
        ("a 1%a", (0, 0), FAIL),
        ("a a**-1", (0, 0), FAIL),
        ("a -a//2+3", (3, 1), PASS),  # Rounded down, not towards zero.
        ("a -a%5", (3, 2), PASS),
    ],
)
def test_shape_arithmetic_is_pythons(shape, sizes, verdict):
    assert_verdict(verdict, taking(spec(shape)), Array(shape=sizes))


def test_eight_threads_call_while_a_ninth_flips_the_switches():
    class Signal(NeuralModule):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate

        @property
        def input_types(self):
            return {"x": [spec("n", AudioSignal(self.rate))]}

        @property
        def output_types(self):
            return {"y": spec("n+1", AudioSignal(self.rate))}

        @typecheck
        def forward(self, x):
            return zeros(len(x[0]) + 1)

    def call(thread):
        caught = 0
        for rate in range(300):  # Together, enough to make the site forget its plans.
            module = Signal(rate * 8 + thread)
            module([module([zeros(thread), Array(shape=(thread,))])])
            try:
                module([zeros(1), zeros(2)])
            except NeuralTypeError:
                caught += 1
        return caught

    def flip():
        while not done.wait(1e-4):
            with typecheck.disable_checks(), typecheck.disable_semantic_checks():
                done.wait(1e-4)

    done, interval = threading.Event(), sys.getswitchinterval()
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, interval)
        sys.setswitchinterval(1e-5)
        pool = stack.enter_context(ThreadPoolExecutor(9))
        stack.callback(done.set)
        pool.submit(flip)
        assert sum(pool.map(call, range(8))) > 0
    assert is_typecheck_enabled()


def test_the_interpreter_can_exit_while_a_daemon_thread_is_inside_a_call(run_python):
    program = """
        import threading, time, torch
        from neuraltypes import spec, typecheck

        @typecheck(input_types={"x": spec("n")}, output_types={"y": spec("n")})
        def wait(x):
            inside.set()
            while True:
                time.sleep(0.001)

        inside = threading.Event()
        threading.Thread(target=wait, args=[torch.zeros(2)], daemon=True).start()
        print(inside.wait())
    """
    assert run_python(program) == "True"
