"""Saving and restoring a model of about 500 MB, from a warm page cache.

The model is NeMo's own Conformer-CTC, and a stack of transformer blocks written once for both libraries.
A restore includes reading every weight afterwards, and ours includes checking every CRC.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
import shutil
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf, open_dict
from torch import nn

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, NEMO, Contender
from benchmarks.measures import Duration, Reading
from benchmarks.targets import AtMost, Cheaper, Cost

WIDTH, BLOCKS, ROUNDS = 1024, 10, 4
CONNECTOR = Contender("NeMo with our connector")
RAW = Contender("write and fsync")
WEIGHTS = Contender("the weights")
TENTH = Contender("ours, a tenth the size")
SAFETENSORS = Contender("ours, safetensors")
LOAD_MODEL = Contender("build and safetensors' load_model")
BUILD = Contender("the constructor alone")


@cache
def scratch() -> Path:
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    return Path(directory)


def block(width: int) -> nn.Module:
    attention = nn.MultiheadAttention(width, 8)
    return nn.ModuleList(
        [attention, nn.Linear(width, 4 * width), nn.Linear(4 * width, width), nn.LayerNorm(width)]
    )


@cache
def stack_class(contender: Contender) -> Any:
    if contender == NEMO:
        from nemo.core import ModelPT as Base
    else:
        from neuraltypes import NeuralModule as Base

    class Stack(Base):
        setup_training_data = setup_validation_data = list_available_models = None

        def __init__(self, cfg: Any) -> None:
            if contender == NEMO:
                super().__init__(cfg)
                with open_dict(self.cfg):
                    del self.cfg["target"]  # NeMo refuses to restore a class that is not its own
            else:
                super().__init__()
            self.blocks = nn.ModuleList(block(cfg.width) for _ in range(cfg.blocks))

    return Stack


def stack(contender: Contender) -> Any:
    config = OmegaConf.create({"width": WIDTH, "blocks": BLOCKS // 10 if contender == TENTH else BLOCKS})
    return stack_class(contender)(config)


def conformer() -> Any:
    from nemo.collections.asr.models import EncDecCTCModel

    modules, labels = "nemo.collections.asr.modules", list(" abcdefghijklmnopqrstuvwxyz'")
    encoder = {"feat_in": 80, "n_layers": 18, "d_model": 512, "n_heads": 8}
    decoder = {"feat_in": 512, "num_classes": len(labels), "vocabulary": labels}
    config = {
        "labels": labels,
        "preprocessor": {"_target_": f"{modules}.AudioToMelSpectrogramPreprocessor", "features": 80},
        "encoder": {"_target_": f"{modules}.ConformerEncoder", **encoder},
        "decoder": {"_target_": f"{modules}.ConvASRDecoder", **decoder},
    }
    return EncDecCTCModel(OmegaConf.create(config))


def path_for(name: str, contender: Contender) -> str:
    suffix = "safetensors" if contender in (SAFETENSORS, LOAD_MODEL) else "nemo"
    return str(scratch() / f"{name} by {contender.name}.{suffix}")


@cache
def saved(kind: str, contender: Contender) -> str:
    path = path_for(kind, contender)
    (conformer() if kind == "conformer" else stack(contender)).save_to(path)
    return path


def build_and_load(path: str) -> Any:
    from safetensors.torch import load_model

    model = stack(NATIVE)
    load_model(model, path)
    return model


def restorer(kind: str, contender: Contender, path: str) -> Callable[[], float]:
    others = {LOAD_MODEL: build_and_load, BUILD: lambda path: stack(NATIVE)}
    restore = others.get(contender, stack_class(contender).restore_from)
    if kind == "conformer":
        from nemo.collections.asr.models import EncDecCTCModel

        restore = EncDecCTCModel.restore_from
    if contender == CONNECTOR:
        from neuraltypes.integrations.nemo import SaveRestoreConnector

        restore = partial(restore, save_restore_connector=SaveRestoreConnector())
    return lambda: sum(float(tensor.sum()) for tensor in restore(path).state_dict().values())


def restoring(kind: str, contender: Contender) -> Reading:
    restore = restorer(kind, contender, saved(kind, contender))

    def once() -> float:
        # Every round starts as a first restore does: with no dead model about, and no freed pages to reuse.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return timeit.timeit(restore, "gc.enable()", number=1, globals={"gc": gc})

    return Reading(lambda: min(once() for _ in range(ROUNDS)), "s")


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def added_peak(kind: str, contender: Contender, path: str) -> float:
    restore = restorer(kind, contender, path)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    restore()
    return status("VmHWM") - before


def memory(kind: str, contender: Contender) -> Reading:
    path = saved(kind, NATIVE if contender == WEIGHTS else contender)
    if contender == WEIGHTS:
        return Reading(partial(os.path.getsize, path), "B")

    def in_new_process() -> float:  # whose allocator holds no freed memory to reuse
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(added_peak, kind, contender, path).result()

    return Reading(in_new_process, "B")


def written(contender: Contender) -> Reading:
    """The bytes that a restore writes anywhere, which would show a temporary copy."""
    restore = restorer("stack", contender, saved("stack", contender))

    def so_far() -> int:
        return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])

    def read() -> float:
        before = so_far()
        restore()
        return so_far() - before

    return Reading(read, "B")


def saving(contender: Contender) -> Duration:
    model, path = stack(contender), Path(path_for("saved", contender))

    def write_and_sync() -> None:
        with path.open("wb") as file:
            for tensor in model.state_dict().values():
                file.write(tensor.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    return Duration(write_and_sync if contender == RAW else partial(model.save_to, str(path)), rounds=ROUNDS)


LINEAR = AtMost(NATIVE, 12, of=TENTH)
CASES = [
    Case(
        "restore a stack",
        partial(restoring, "stack"),
        [Cheaper(NATIVE, NEMO, 2), Cheaper(NATIVE, BUILD), LINEAR, AtMost(SAFETENSORS, 1, of=LOAD_MODEL)],
    ),
    Case("restore a Conformer", partial(restoring, "conformer"), [Cheaper(CONNECTOR, NEMO, 2)]),
    Case(
        "peak memory of a stack's restore",
        partial(memory, "stack"),
        [
            AtMost(NATIVE, 1.2, of=WEIGHTS),
            AtMost(SAFETENSORS, 1.2, of=WEIGHTS),
            Cheaper(NATIVE, NEMO),
            LINEAR,
        ],
    ),
    Case(
        "peak memory of a Conformer's restore",
        partial(memory, "conformer"),
        [AtMost(CONNECTOR, 1.2, of=WEIGHTS), Cheaper(CONNECTOR, NEMO)],
    ),
    Case("disk written by a restore", written, [Cost(NATIVE, under=1e6), Cost(NEMO)]),
    Case(
        "save a stack",
        saving,
        [AtMost(NATIVE, 1.2, of=RAW), AtMost(SAFETENSORS, 1.2, of=RAW), Cheaper(NATIVE, NEMO), LINEAR],
    ),
]
