"""Two inputs and one output that are not plain tensors."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.annotating import method_overhead, tensor
from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, PEERS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest


class Subclass(Tensor):
    """It inherits `__torch_function__`, which makes even `.shape` a call of Python code."""


@cache
def mesh() -> DeviceMesh:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return DeviceMesh("cpu", [0])


def passing(convert: Callable[[Tensor], Any], contender: Contender) -> Overhead:
    x, y, result = (convert(torch.zeros(4, 16, 32)) for _ in range(3))
    features = tensor(contender, "B T D", array=Tensor if isinstance(x, Tensor) else np.ndarray)

    def forward(self, x: features, y: features) -> features:
        return result

    return method_overhead(contender, forward, {"x": x, "y": y}, {"y": convert(torch.zeros(4, 16))})


KINDS = {
    "Parameter": (nn.Parameter, 20),
    "a subclass": (lambda x: x.as_subclass(Subclass), None),
    "NumPy": (Tensor.numpy, None),
    "DTensor": (lambda x: DTensor.from_local(x, mesh(), [Shard(0)]), 20),
}
CASES = [
    Case(title, partial(passing, convert), [BeatsFastest(ours, PEERS, times) for ours in (NATIVE, SPEC)])
    for title, (convert, times) in KINDS.items()
]
