PROGRAM = """
    import sys, threading, torch
    from typing import Annotated
    from neuraltypes import check, spec, typecheck

    type Nest = Annotated[torch.Tensor, spec("n")] | list[Nest]
    nest = torch.zeros(1)
    for _ in range(60):
        nest = [nest]

    @typecheck
    def plain(x: Annotated[torch.Tensor, spec("n")]) -> Annotated[torch.Tensor, spec("n")]: return plain(x)
    @typecheck
    def nested(x: Nest, depth=0): return depth < 3000 and nested(x, depth + 1)

    def descend():
        for function, value in (plain, torch.zeros(1)), (nested, nest):
            try:
                function(value)
            except RecursionError:
                pass
        print("survived")

    sys.setrecursionlimit(100_000)
    descend()
    for size in (64 << 10, 100 << 10, 256 << 10, 1 << 20):
        threading.stack_size(size)
        thread = threading.Thread(target=descend)
        thread.start()
        thread.join()
"""


def test_deep_recursion_under_a_raised_limit_is_no_crash_on_any_stack(run_python):
    assert run_python(PROGRAM).split() == ["survived"] * 5
