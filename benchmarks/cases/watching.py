"""What `watch` adds to training: to a step that it leaves alone, to one that it watches, and to compiling."""

import multiprocessing
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from examples.train_characters import CharacterTransformer, LogSoftmax, negative_log_likelihood
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.cases.archives import status
from benchmarks.contenders import NATIVE, Contender
from benchmarks.measures import Call, Duration, Reading
from benchmarks.targets import AtMost, Cost
from neuraltypes import watch

PLAIN = Contender("without watch")
type Workload = Callable[[], Call]


def stepper(model: nn.Module, loss: Callable[[], Tensor]) -> Call:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()

    return step


def transformer(batch: int = 16, **options: int) -> Call:
    model = nn.Sequential(CharacterTransformer(64, **options), LogSoftmax())
    text = torch.randint(64, (batch, 65))
    return stepper(model, lambda: negative_log_likelihood(model(text[:, :-1]), text[:, 1:]))


def convolutions() -> Call:
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*(layer for group in layers for layer in group), nn.Flatten(), nn.Linear(4096, 10))
    images, labels = torch.randn(32, 16, 16, 16), torch.randint(10, (32,))
    return stepper(model, lambda: nn.functional.cross_entropy(model(images), labels))


def perceptron(wrap: Callable[[nn.Module], Callable[..., Tensor]] = lambda model: model) -> Call:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    forward, images, labels = wrap(model), torch.randn(64, 784), torch.randint(10, (64,))
    return stepper(model, lambda: nn.functional.cross_entropy(forward(images), labels))


def llama() -> Call:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig.from_dict(sizes | {"num_attention_heads": 4, "num_key_value_heads": 2})
    )
    tokens = torch.randint(100, (4, 16))
    return stepper(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def around(contender: Contender) -> AbstractContextManager[object]:
    return nullcontext() if contender == PLAIN else watch()


def three_steps(step: Call, contender: Contender) -> None:
    """All three are watched. Entering and leaving the block is counted too."""
    with around(contender):
        for _ in range(3):
            step()


def watched_time(workload: Workload, contender: Contender) -> Duration:
    return Duration(partial(three_steps, workload(), contender), rounds=20)


class Idle(torch.optim.Optimizer):
    def step(self) -> None:  # type: ignore[override]
        pass


def unwatched_share(workload: Workload, _: Contender) -> Reading:
    """An unwatched step runs two optimizer hooks and nothing else of ours, as tests/watching checks.

    That is far less than a real step's time varies, so the hooks are timed on an optimizer that does nothing.
    """

    def best(contender: Contender) -> float:
        optimizer = Idle([torch.zeros(1)], {})
        with around(contender):
            return min(timeit.repeat(optimizer.step, number=20, repeat=100)) / 20

    def read() -> float:
        added = statistics.median(best(NATIVE) - best(PLAIN) for _ in range(15))
        return 100 * added / min(timeit.repeat(workload(), number=1, repeat=30))

    return Reading(read, "%")


def added_peak(contender: Contender) -> float:
    three_steps(transformer(1), contender)  # for the imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    three_steps(transformer(64, width=256, depth=4), contender)
    return status("VmHWM") - before


def memory(contender: Contender) -> Reading:
    def in_new_process() -> float:  # whose allocator holds no freed memory to reuse
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(added_peak, contender).result()

    return Reading(in_new_process, "B")


def compilations(contender: Contender) -> Reading:
    def read() -> float:
        graphs = []
        torch.compiler.reset()
        step = perceptron(partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph))
        with around(contender):
            for _ in range(40):
                step()
        return len(graphs)

    return Reading(read, "graphs")


WORKLOADS = {
    "the demo's typed transformer": transformer,
    "a small convolutional network": convolutions,
    "a two-layer perceptron": perceptron,
    "a tiny Llama, on 4 x 16 tokens": llama,
}
CASES = [
    *(
        Case(
            f"added to an unwatched step of {title}",
            partial(unwatched_share, each),
            [Cost(NATIVE, under=0.1)],
        )
        for title, each in WORKLOADS.items()
    ),
    *(
        Case(f"three watched steps of {title}", partial(watched_time, each), [AtMost(NATIVE, 3, of=PLAIN)])
        for title, each in WORKLOADS.items()
    ),
    Case("peak memory of watched steps of a transformer", memory, [AtMost(NATIVE, 1.2, of=PLAIN)]),
    Case("compilations in 40 steps", compilations, [AtMost(NATIVE, 1, of=PLAIN)]),
]
