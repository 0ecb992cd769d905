"""Small models to save, and ways to look inside an archive and to make one by hand."""

import io
import tarfile
from pathlib import Path

import torch
import yaml
from torch import nn

from neuraltypes import Model, NeuralModule

CONFIG, WEIGHTS, MANIFEST = "model_config.yaml", "model_weights.ckpt", "neuraltypes.json"


class Net(NeuralModule, Model):
    """Takes its config whole, as NeMo's models do."""

    def __init__(self, cfg, trainer=None):
        super().__init__()
        self.cfg, self.trainer = cfg, trainer
        self.linear = nn.Linear(cfg["width"], cfg["width"])
        if "vocabulary" in cfg:
            self.path = self.register_artifact("vocabulary", cfg["vocabulary"])
            self.words = Path(self.path).read_text(encoding="utf-8").split()
        if "part" in cfg:
            self.part = self.from_config_dict(cfg["part"])

    def forward(self, x):
        return self.linear(x)


class Child(Net):
    pass


class Layer(NeuralModule):
    """Takes keywords, as NeMo's modules do."""

    def __init__(self, width=2, *, extra=None, vocabulary=None):
        super().__init__()
        self.width, self.extra = width, extra
        self.linear = nn.Linear(width, width)
        self.path = self.register_artifact("vocabulary", vocabulary)

    def forward(self, x):
        return self.linear(x)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def members_of(path):
    with tarfile.open(path) as tar:
        return {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()}


def write_tar(path, members, mode="w"):
    """`members` maps a name, or a `TarInfo`, to its bytes."""
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name) if isinstance(name, str) else name
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def checkpoint(state, **options):
    file = io.BytesIO()
    torch.save(state, file, **options)
    return file.getvalue()


def handmade(path, config, state=None, **members):
    """An archive such as NeMo writes. `config` is YAML text or a dict; the weights fit a width of 2."""
    text = config if isinstance(config, str) else yaml.safe_dump(config)
    state = Layer().state_dict() if state is None else state
    return write_tar(path, {CONFIG: text.encode(), WEIGHTS: checkpoint(state), **members})


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def unpacked(path, members=None):
    """Replace a tar file with a directory of its members, or of these."""
    members = members or members_of(path)
    path.unlink()
    path.mkdir()
    for name, data in members.items():
        (path / name).write_bytes(data)
    return path


def nemos_members(path):
    """The members that NeMo would have written. No manifest holds their checksums."""
    return {name: data for name, data in members_of(path).items() if name != MANIFEST}


def everything(model):
    """Each tensor's bytes and properties, which tensors are one or share memory, and each module's mode."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))
    firsts, found = {}, {}
    for name, tensor in sorted(tensors.items()):
        dense = tensor.detach().to_dense()
        storage = dense.untyped_storage()
        first, start = firsts.setdefault(storage, (name, dense.data_ptr()))
        found[name] = (
            (type(tensor), tensor.requires_grad, tensor.dtype, tensor.layout, tensor.shape, dense.stride()),
            (firsts.setdefault(id(tensor), name), first, dense.data_ptr() - start),
            hash(dense.cpu().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()),
        )
    modules = sorted(model.named_modules(remove_duplicate=False), key=lambda item: item[0])
    return found | {f"module {name}": (m.training, firsts.setdefault(id(m), name)) for name, m in modules}
