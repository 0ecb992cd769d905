"""A tag counts for as long as it is true, and no longer."""

import threading

import numpy as np
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, tag_of, tagged, taking
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from neuraltypes import ElementType, NeuralType, spec, typecheck
from neuraltypes.checking.checksums import FIRST_CALLS


class Boxes(ElementType): ...


class Corners(Boxes): ...


class Sized(Boxes): ...


CORNERS, SIZED = spec("n 4", Corners), spec("n 4", Sized)


def giving(declared, body):
    """A new function, with all its first calls before it, that returns `body(...)` as `declared`."""
    return typecheck(output_types={"y": declared})(body)


def detect(**options):
    return giving(SIZED, lambda: (torch.arange(40).view(10, 4) % 7).to(**options))()


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
SAYING_LESS = [spec("..."), spec("_ _"), spec("n 4", Boxes), spec("...", Sized), NeuralType()]


@modes
@pytest.mark.parametrize("declared", SAYING_LESS, ids=str)
@pytest.mark.parametrize("body", [lambda x: x.cpu(), nn.Dropout().eval()], ids=["cpu", "dropout"])
def test_a_function_that_says_less_keeps_the_tag(declared, body, mode):
    hand_on = typecheck({"x": declared}, {"y": declared})(lambda x: body(x))
    with mode():
        boxes = detect(dtype=torch.float32)
        for _ in range(FIRST_CALLS + 2):
            assert hand_on(boxes) is boxes
        assert tag_of(boxes) is SIZED
        assert_verdict(FAIL, taking(CORNERS), boxes)
        assert_verdict(PASS, taking(SIZED), boxes)


def test_a_function_that_says_less_keeps_the_tag_in_compiled_code(compiler):
    hand_on = typecheck({"x": spec("...")}, {"y": spec("...")})(lambda x: x)
    draw, make, boxes = taking(CORNERS), giving(SIZED, lambda x: x + 1), detect()
    assert_verdict(FAIL, compiler(lambda x: draw(hand_on(make(x)))), boxes)
    assert_verdict(FAIL, compiler(lambda x: draw(hand_on(x))), boxes)
    compiler(lambda x: (hand_on(x), x + 1))(boxes)
    assert_verdict(FAIL, draw, boxes)


@pytest.mark.parametrize("between", [lambda: None, detect, lambda: in_a_thread(detect)])
def test_other_checked_calls_change_no_verdict(between):
    cache = {"boxes": detect()}
    look_up = giving(CORNERS, lambda: (between(), cache["boxes"])[1])
    relabel = giving(CORNERS, lambda: (between(), detect())[1])
    look_up()
    assert_verdict(PASS, taking(SIZED), cache["boxes"])
    assert_verdict(PASS, taking(CORNERS), cache["boxes"])
    assert_verdict(FAIL, taking(SIZED), relabel())


def test_a_tensor_that_another_thread_tags_during_the_call_keeps_its_uses():
    cache = {}
    boxes = giving(CORNERS, lambda: (in_a_thread(lambda: cache.update(boxes=detect())), cache["boxes"])[1])()
    assert_verdict(PASS, taking(SIZED), boxes)


CONVERSIONS = {
    "columns": lambda boxes: boxes[:, 2:].add_(boxes[:, :2]),
    "one value": lambda boxes: boxes[5, 1].add_(1),
    "two values change places": lambda boxes: boxes[4, 1:3].copy_(boxes[4, 1:3].flip(0)),
    "out": lambda boxes: torch.mul(boxes, 2, out=boxes),
    "numpy": lambda boxes: np.add(array := boxes.numpy(), 1, out=array),
    "asarray": lambda boxes: np.asarray(boxes)[3].fill(9),
    "numpy of a view": lambda boxes: boxes[2:].detach().numpy().fill(9),
    "shared memory": lambda boxes: boxes.share_memory_().data.fill_(9),  # As another process would.
    "dlpack": lambda boxes: np.from_dlpack(boxes).fill(9),
    "dlpack of a view": lambda boxes: torch.from_dlpack(boxes.data[2:]).fill_(9),
}


@modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_tag_rejects_a_tensor_only_until_it_is_converted_in_place(convert, dtype, mode):
    draw = taking(CORNERS)
    with mode():
        boxes = detect(dtype=dtype)
        assert_verdict(FAIL, draw, boxes)
        convert(boxes)
        assert_verdict(PASS, draw, boxes)


@modes
def test_a_tensor_in_numpys_memory_is_rejected_until_it_is_converted(mode):
    array = np.ones((3, 4))
    with mode():
        boxes = giving(SIZED, lambda: torch.from_numpy(array))()
        assert_verdict(FAIL, taking(CORNERS), boxes)
        array[:, 2:] += array[:, :2]
        assert_verdict(PASS, taking(CORNERS), boxes)


def test_memory_that_is_lent_out_may_be_written_to_after_the_tag_is_set():
    lent = []
    boxes = giving(SIZED, lambda: (made := torch.ones(3, 4), lent.append(np.from_dlpack(made)))[0])()
    lent[0].fill(9)
    assert_verdict(PASS, taking(CORNERS), boxes)


@pytest.mark.parametrize(("changes", "verdict"), [(True, FAIL), (False, PASS)])
def test_in_inference_mode_a_returned_argument_has_its_new_type_if_it_was_changed(changes, verdict):
    convert = typecheck({"x": SIZED}, {"y": CORNERS})(lambda x: x.add_(changes))
    with torch.inference_mode():
        boxes = convert(detect())
        assert_verdict(PASS, taking(CORNERS), boxes)
        assert_verdict(verdict, taking(SIZED), boxes)


def test_a_tag_that_a_user_sets_in_inference_mode_counts_until_a_change():
    with torch.inference_mode():
        boxes = tagged(SIZED, 3, 4)
        assert_verdict(FAIL, taking(CORNERS), boxes)
        boxes += 1
        assert tag_of(boxes) is None
        assert_verdict(PASS, taking(CORNERS), boxes)


def test_later_calls_in_inference_mode_reject_no_converted_tensor():
    make = giving(SIZED, lambda: torch.ones(3, 4))
    with torch.inference_mode():
        for _ in range(FIRST_CALLS + 2):
            assert_verdict(PASS, taking(CORNERS), make().add_(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4, 3).T,
        lambda: torch.ones(4).expand(3, 4),
        lambda: torch.ones(3, 4, dtype=torch.bool),
        lambda: torch.ones(3, 4, dtype=torch.bfloat16),
        lambda: torch.ones(3, 4, dtype=torch.complex64).conj(),
        lambda: torch.full((3, 4), torch.nan),
        lambda: torch.ones(300_000, 4),
    ],
)
def test_any_dense_tensor_is_rejected_in_inference_mode(make):
    with torch.inference_mode():
        assert_verdict(FAIL, taking(CORNERS), giving(SIZED, make)())


def test_a_checksum_is_hidden_from_modes_and_draws_no_random_number():
    class Counting(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += 1
            return function(*args, **kwargs or {})

    state = torch.get_rng_state()
    with torch.inference_mode(), Counting() as mode:
        giving(SIZED, lambda: torch.ones(3, 4))()
    assert mode.operations == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_compiled_code_in_inference_mode_gives_and_takes_tags_that_count(compiler):
    make, draw = compiler(giving(SIZED, lambda x: x + 1)), taking(CORNERS)
    with torch.inference_mode():
        boxes = make(torch.ones(3, 4))
        assert_verdict(FAIL, draw, boxes)
        assert_verdict(FAIL, compiler(lambda x: (draw(x), x + 1)), boxes)
        boxes += 1
        assert_verdict(PASS, draw, boxes)
        assert_verdict(PASS, compiler(lambda x: (draw(x), x + 1)), boxes)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_may_convert_a_tensor_in_place(mode, compiler):
    make, draw = giving(SIZED, lambda x: x + 1), taking(CORNERS)

    def convert(boxes):
        boxes[:, 2:] += boxes[:, :2]
        return draw(boxes)

    with mode():
        assert_verdict(FAIL, compiler(lambda x: draw(make(x))), torch.ones(3, 4))
        assert_verdict(PASS, compiler(lambda x: convert(make(x))), torch.ones(3, 4))
        compiler(convert)(detect())


def test_the_error_says_how_to_clear_a_tag_after_a_write_through_data():
    boxes = detect()
    boxes.data += 1
    assert "del x.neural_type" in str(rejection(taking(CORNERS), boxes))
    del boxes.neural_type
    assert_verdict(PASS, taking(CORNERS), boxes)


CELL = """
class Shape(ElementType):
    def __init__(self, unit=None):
        self._params = {"unit": unit}
class Circle(Shape): ...
class Square(Shape): ...
"""


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("Circle()", "Circle()", PASS),
        ("Circle()", "Shape()", PASS),
        ("Circle('mm')", "Circle('mm')", PASS),
        ("Circle('mm')", "Circle('cm')", FAIL),
        ("Circle()", "Square()", FAIL),
        ("Shape()", "Circle()", FAIL),
    ],
)
def test_a_class_that_is_defined_again_is_the_same_meaning(old, new, verdict):
    scope = {"ElementType": ElementType, "__name__": "notebook"}
    exec(CELL, scope)  # noqa: S102
    tensor = tagged(spec("n", eval(old, scope)), 2)
    exec(CELL, scope)  # noqa: S102
    assert_verdict(verdict, taking(spec("n", eval(new, scope))), tensor)
