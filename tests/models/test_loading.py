"""A restore reads straight into the model, and must give what a constructor and `load_state_dict` give."""

import copy
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from models.networks import WEIGHTS, everything, handmade, members_of, write_tar
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

from neuraltypes import NeuralModule
from neuraltypes.models.errors import ArchiveError

N = 96
"""Wide enough for a weight to be read straight into place."""


def tied(m):
    m.embedding, m.head = nn.Embedding(N, N, padding_idx=0), nn.Linear(N, N)
    m.head.weight = m.embedding.weight


def views(m):
    flat = torch.empty(2, N, N).normal_()
    m.a, m.b = nn.Parameter(flat[0]), nn.Parameter(flat[1].t())
    m.register_buffer("alias", m.first.weight.data[3], persistent=False)


def partly_saved(m):
    m.register_buffer("whole", torch.rand(2, N, N), persistent=False)
    m.half_of_it = nn.Parameter(m.whole[0])


def unsaved_buffers(m):
    m.register_buffer("table", torch.arange(N).sin(), persistent=False)
    m.register_buffer("noise", torch.randn(N, N), persistent=False)
    m.register_buffer("order", torch.randperm(N), persistent=False)


def read_while_building(m):
    m.register_buffer("norm", torch.tensor(m.first.weight.norm().item()), persistent=False)
    m.register_buffer("initial", torch.cat([m.first.weight.data]), persistent=False)
    m.register_buffer("array", torch.from_numpy(nn.Linear(N, N).weight.detach().numpy()), persistent=False)


def in_another_thread(m):
    with ThreadPoolExecutor(1) as pool:
        m.register_buffer("seen", pool.submit(torch.tanh, m.first.weight.data).result(), persistent=False)
        m.register_buffer("drawn", pool.submit(torch.randn, N).result(), persistent=False)


def through_dlpack(m):
    shared = torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.first.weight.data))
    m.register_buffer("seen", shared.clone(), persistent=False)


def mapped(m):
    m.register_buffer("sums", torch.vmap(torch.sum)(torch.randn(N, N)), persistent=False)


def seeded(m):
    for name in "ab":
        torch.manual_seed(5)
        m.register_buffer(name, torch.empty(N).uniform_(), persistent=False)
    with torch.random.fork_rng():
        torch.manual_seed(6)
        m.forked = nn.Linear(N, N)
        m.register_buffer("c", torch.rand(N), persistent=False)
    m.register_buffer("d", torch.rand(N), persistent=False)
    m.register_buffer(
        "e", torch.empty(N).normal_(generator=torch.Generator().manual_seed(1)), persistent=False
    )


def reinitialised(m):
    nn.init.xavier_uniform_(m.first.weight)
    nn.init.constant_(m.first.bias, 0.5)
    m.first.weight.data.mul_(2)[1].zero_()
    m.token = nn.Parameter(torch.randn(N, N) * 0.02)
    m.truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(N, N)))
    m.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(N, N)))


def overwritten(m):
    table = torch.empty(N, N).normal_().copy_(torch.ones(N, N))
    table[0].uniform_()
    m.register_buffer("table", table, persistent=False)
    shared = torch.zeros(N)
    array = shared.numpy()
    shared.normal_()
    m.register_buffer("through_numpy", torch.tensor(array.tolist()), persistent=False)


def wrapped_initialisers(m):
    original = nn.init.normal_

    def normal_(*args, **kwargs):
        return original(*args, **kwargs)

    with mock.patch.object(nn.init, "normal_", normal_):  # as transformers does
        m.embedding = nn.Embedding(N, N)


def layers(m):
    m.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(N, 2, N, batch_first=True), 2)
    m.rnn, m.norm = nn.LSTM(N, N), nn.BatchNorm1d(N)
    m.conv = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)


def parametrized(m):
    m.a, m.b = parametrizations.weight_norm(nn.Linear(N, N)), parametrizations.spectral_norm(nn.Linear(N, N))


def dtypes(m):
    m.a, m.b = nn.Linear(N, N, dtype=torch.bfloat16), nn.Linear(N, N, dtype=torch.cfloat)
    m.register_buffer("counts", torch.randint(9, (N, N)))
    m.register_buffer("small", torch.randn(2 * N, N).to(torch.float8_e4m3fn))
    m.register_buffer("nothing", torch.empty(0, N))


def sparse(m):
    m.register_buffer("graph", torch.randn(N, N).to_sparse())


def hooks(m):
    def before(module, state, prefix, *_):
        reader = threading.Thread(target=lambda: state.update({"first.weight": state["first.weight"] * 2}))
        reader.start()
        reader.join()

    m.register_load_state_dict_pre_hook(before)
    m.register_load_state_dict_post_hook(
        lambda module, _: module.register_buffer(
            "total", module.first.weight.sum().detach(), persistent=False
        )
    )


class WithExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.randn(N, N), persistent=False)

    def get_extra_state(self):
        return {"kept": self.kept}

    def set_extra_state(self, state):
        self.kept = state["kept"]


def extra_state(m):
    m.extra = WithExtraState()


RECIPES = {
    recipe.__name__: recipe
    for recipe in [
        *(tied, views, partly_saved, unsaved_buffers, read_while_building, seeded, reinitialised),
        *(wrapped_initialisers, overwritten, layers, parametrized, dtypes, sparse, hooks, extra_state),
        *(mapped, in_another_thread, through_dlpack),
    ]
}


class Subject(NeuralModule):
    def __init__(self, recipe=None):
        super().__init__()
        self.first = nn.Linear(N, N)
        if recipe:
            RECIPES[recipe](self)
        self.last = nn.Linear(N, N)


def halved(state):
    return {
        k: v.half() if getattr(v, "dtype", None) == torch.float32 and not v.is_sparse else v
        for k, v in state.items()
    }


CHANGES = {
    "as saved": (lambda state: state, True),
    "other dtypes": (halved, True),
    "the last missing": (lambda state: {k: v for k, v in state.items() if "last" not in k}, False),
    "most missing": (lambda state: {"first.weight": state["first.weight"], "other": torch.ones(N, N)}, False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_restore_equals_a_plain_load(recipe, change, path):
    edit, strict = CHANGES[change]
    trained = Subject(recipe)
    for parameter in trained.parameters():
        parameter.data.add_(1)
    state = edit(trained.state_dict())
    handmade(path, {"recipe": recipe}, state)
    torch.manual_seed(0)
    plain = Subject(recipe)
    plain.load_state_dict(copy.deepcopy(state), strict=strict)
    torch.manual_seed(0)
    assert everything(Subject.restore_from(path, strict=strict)) == everything(plain)


@pytest.mark.parametrize(
    "convert", [lambda model: model, lambda model: model.double().eval()], ids=["", "double"]
)
@pytest.mark.parametrize("recipe", [r for r in RECIPES if r not in ("hooks", "extra_state")])
def test_a_restore_gives_back_each_kind_of_model(recipe, convert, any_path):
    model = convert(Subject(recipe))
    model.save_to(any_path)
    assert everything(Subject.restore_from(any_path)) == everything(model)


def test_a_lazy_module_takes_its_shape_from_the_archive(path):
    state = nn.Linear(N, N).state_dict()
    again = Subject.restore_from(
        handmade(path, {"_target_": "torch.nn.LazyLinear", "out_features": N}, state)
    )
    torch.testing.assert_close(again.state_dict(), state, rtol=0, atol=0)


def test_a_constructor_may_restore_another_model(path, tmp_path):
    class Student(NeuralModule):
        def __init__(self):
            super().__init__()
            self.own = nn.Linear(N, N)
            self.teachers = [Subject.restore_from(tmp_path / "teacher.nemo")]  # outside the state dict

    teacher = Subject("tied")
    teacher.save_to(tmp_path / "teacher.nemo")
    student = Student()
    student.save_to(path)
    again = Student.restore_from(path)
    assert (everything(again), everything(again.teachers[0])) == (everything(student), everything(teacher))


class Forking(NeuralModule):
    """Its worker processes read from the archive, while a thread of the restore checks the weights."""

    def __init__(self, workers=0):
        super().__init__()
        processes = [multiprocessing.get_context("fork").Process(target=self.read) for _ in range(workers)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(20)
            process.kill()
        self.exit_codes = [process.exitcode for process in processes]
        self.register_buffer("large", torch.zeros(2**23))

    def read(self):
        assert Path(self.register_artifact("code", __file__)).read_bytes() == Path(__file__).read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_constructor_may_fork_workers_that_read_its_artifacts(path):
    model = Forking()
    model.read()
    model.save_to(path)
    assert Forking.restore_from(path, arguments={"workers": 4}).exit_codes == [0] * 4


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.large = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[0].numel() >= N * N:
            self.large += args[0].data_ptr() != args[1].data_ptr()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("recipe", "copies"), [(None, 0), ("tied", 0), ("hooks", 2)])
def test_large_weights_are_read_straight_into_a_model_without_loading_hooks(recipe, copies, any_path):
    Subject(recipe).save_to(any_path)
    with Copies() as counted:
        Subject.restore_from(any_path)
    assert counted.large == copies


class Summary:
    """Looks at a tensor while it is being unpickled."""

    def __setstate__(self, state):
        self.total = state["values"].sum().item()


def test_an_allowed_class_sees_the_values_of_its_tensors_while_it_is_unpickled(path):
    class Noted(Subject):
        def set_extra_state(self, state):
            self.total = state.total

    summary = Summary()
    summary.values = torch.ones(N, N)
    handmade(path, {"recipe": None}, Subject().state_dict() | {"_extra_state": summary})
    with torch.serialization.safe_globals([Summary]):
        assert Noted.restore_from(path).total == N * N


@pytest.mark.parametrize("recipe", [None, "hooks", "views", "sparse"])
def test_damage_is_found_even_in_a_tensor_that_the_model_does_not_use(recipe, path):
    handmade(
        path,
        {"recipe": recipe},
        Subject(recipe).state_dict() | {"unused": torch.full([N * N * 4], 77).byte()},
    )
    members = members_of(path)
    write_tar(path, members | {WEIGHTS: members[WEIGHTS].replace(b"M" * 99, b"M" * 98 + b"L", 1)})
    with pytest.raises(ArchiveError, match="checksum does not match"):
        Subject.restore_from(path, strict=False)
