import copy
import re

import pytest
import torch
from graph.flow.wiring import arrival, through
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from neuraltypes import AudioSignal, LogitsType, LogprobsType, NeuralType, ProbsType, spec
from neuraltypes.graph.flow import RULES, Known, keep

pytestmark = pytest.mark.usefixtures("strictly")

LOGITS = spec("B T V", LogitsType)
AXES = "(B=2, T=3, V=5)"
SAME = f"{AXES} LogitsType"


def after(operation, gives=LOGITS, shape=(2, 3, 5), device="cpu"):
    return arrival(through(gives, operation, NeuralType(), shape, device)).tensor


def overwritten(x):
    x[0] = 0
    return x


def changed_through_a_view(x):
    x[0].sin_()
    return x


def changed_through_data(x):
    x.data.exp_()
    return x


OPERATIONS = {
    "to": (lambda x: x.to(torch.float64), SAME),
    "to, changing nothing": (lambda x: x.to(x.device), SAME),
    "half": (lambda x: x.half(), SAME),
    "type_as": (lambda x: x.type_as(x.new_ones(1).double()), SAME),
    "clone": (torch.clone, SAME),
    "deepcopy": (copy.deepcopy, SAME),
    "copy_": (lambda x: torch.empty_like(x).copy_(x), SAME),
    "detach": (lambda x: x.detach(), SAME),
    "data": (lambda x: x.data, SAME),
    "dropout": (F.dropout, SAME),
    "dropout in place": (lambda x: F.dropout(x, inplace=True), SAME),
    "a module of dropout": (nn.Dropout1d(), SAME),
    "/": (lambda x: x / 2, SAME),
    "//": (lambda x: x // 2, SAME),
    "* from the left": (lambda x: 0.5 * x, SAME),
    "*=": (lambda x: x.__imul__(2), SAME),
    "a learnt temperature": (lambda x: nn.Parameter(torch.ones(1, device=x.device)) * x, SAME),
    "keywords": (lambda x: torch.div(input=x, other=2), SAME),
    "aten": (lambda x: torch.ops.aten.transpose.int(x, 0, 1), "(T=3, B=2, V=5) LogitsType"),
    "slice": (lambda x: x[:, 1:], "(B=2, T=2, V=5) LogitsType"),
    "narrow": (lambda x: x.narrow(1, 0, 2), "(B=2, T=2, V=5) LogitsType"),
    "chunk": (lambda x: x.chunk(2)[1], "(B=1, T=3, V=5) LogitsType"),
    "transpose": (lambda x: x.transpose(-1, 0), "(V=5, T=3, B=2) LogitsType"),
    "transpose_": (lambda x: x.transpose_(dim0=0, dim1=1), "(T=3, B=2, V=5) LogitsType"),
    "permute": (lambda x: x.permute(2, 0, -2), "(V=5, B=2, T=3) LogitsType"),
    "permute by a tuple": (lambda x: torch.permute(x, dims=(2, 0, 1)), "(V=5, B=2, T=3) LogitsType"),
    "movedim": (lambda x: x.movedim(0, -1), "(T=3, V=5, B=2) LogitsType"),
    "mT": (lambda x: x.mT, "(B=2, V=5, T=3) LogitsType"),
    "T": (lambda x: x[0].T, "(V=5, T=3) LogitsType"),
    "unsqueeze": (lambda x: x.unsqueeze(-2), "(B=2, T=3, 1, V=5) LogitsType"),
    "squeeze": (lambda x: x[:, :1].squeeze(), "(B=2, V=5) LogitsType"),
    "squeeze of one axis": (lambda x: x[:1, :1].squeeze(1), "(B=1, V=5) LogitsType"),
    "squeeze of a long axis": (lambda x: x.squeeze(0), SAME),
    "an integer": (lambda x: x[:, -1], "(B=2, V=5) LogitsType"),
    "None and ...": (lambda x: x[None, ..., 0], "(1, B=2, T=3) LogitsType"),
    "an array": (lambda x: x[:, torch.tensor([0, 1])], "(B=2, 2, V=5) LogitsType"),
    "two arrays": (lambda x: x[[0, 1], :, [0, 1]], "(2, T=3) LogitsType"),
    "a scalar mask": (lambda x: x[0, 0, 0][torch.tensor(True)], "(1) LogitsType"),
    "iteration": (lambda x: next(iter(x)), "(T=3, V=5) LogitsType"),
    "expand": (lambda x: x.expand(4, -1, -1, -1), "(4, B=2, T=3, V=5) LogitsType"),
    "reshape": (lambda x: x.reshape(3, 2, 5), "(3, 2, V=5) LogitsType"),
    "mean": (lambda x: x.mean(1), "(B=2, V=5) LogitsType"),
    "keepdim": (lambda x: x.amax(dim=(0, 1), keepdim=True), "(B=1, T=1, V=5) LogitsType"),
    "mean of all": (torch.mean, "() LogitsType"),
    "the values of max": (lambda x: x.max(1).values, "(B=2, V=5) LogitsType"),
    "the indices of max": (lambda x: x.max(1).indices, "(B=2, V=5)"),
    "argmax": (lambda x: x.argmax(axis=-1), "(B=2, T=3)"),
    "std": (lambda x: x.std(False), "()"),
    "norm": (lambda x: x.norm(dim=1), "(B=2, V=5)"),
    "softmax": (lambda x: x.softmax(-1), "(B=2, T=3, V=5) ProbsType"),
    "log_softmax": (lambda x: F.log_softmax(x, dim=2), "(B=2, T=3, V=5) LogprobsType"),
    "special": (lambda x: torch.special.log_softmax(x, 2), "(B=2, T=3, V=5) LogprobsType"),
    "log": (lambda x: x.softmax(-1).log_(), "(B=2, T=3, V=5) LogprobsType"),
    "exp": (lambda x: x.log_softmax(-1).exp(), "(B=2, T=3, V=5) ProbsType"),
    "exp of logits": (torch.exp, "(B=2, T=3, V=5)"),
    "softmax of the unknown": (lambda x: x.sin().softmax(-1), f"{AXES} ProbsType"),
    "sin": (torch.sin, AXES),
    "sin_": (lambda x: x.sin_(), AXES),
    "out=": (lambda x: torch.sin(x.clone(), out=x), AXES),
    "+": (lambda x: x + 1, SAME),
    "a negative factor": (lambda x: x * -1, AXES),
    "a reciprocal": (lambda x: 2 / x, AXES),
    "a product": (lambda x: x * x, AXES),
    "max of two": (lambda x: torch.max(x, x), AXES),
    "a view of the bits": (lambda x: x.view(torch.int32), "(2, 3, 5)"),
    "as the other tensor": (lambda x: torch.ones(2, 3, 5).type_as(x), "(2, 3, 5)"),
    "a change through data": (changed_through_data, AXES),
    "assignment": (overwritten, SAME),
    "a change through a view": (changed_through_a_view, AXES),
    "an unknown operation": (lambda x: torch.fft.rfft(x).real, "(2, 3, 3)"),
    "merging": (lambda x: x.flatten(0, 1), "(6, V=5) LogitsType"),
    "merging and splitting": (lambda x: x.view(-1, 5).float().view(2, 3, 5), SAME),
    "splitting": (lambda x: x[..., :4].unflatten(2, (2, 2)).transpose(1, 2), "(B=2, 2, T=3, 2) LogitsType"),
    "a view with one more axis": (lambda x: x.view(2, 1, 3, 5), "(B=2, 1, T=3, V=5) LogitsType"),
    "a batch of one": (lambda x: x[:1].reshape(1, 15), "(B=1, 15) LogitsType"),
    "a slice of a merged axis": (lambda x: x.view(6, 5)[:4].view(2, 2, 5), "(2, 2, V=5) LogitsType"),
    "linear": (lambda x: F.linear(x, x.new_ones(7, 5)), "(B=2, T=3, 7)"),
    "conv1d": (lambda x: F.conv1d(x.mT, x.new_ones(7, 5, 2)), "(B=2, 7, T=2)"),
    "conv1d without a batch": (lambda x: F.conv1d(x[0].T, x.new_ones(7, 5, 2)), "(7, T=2)"),
    "pooling": (lambda x: F.avg_pool1d(x.mT, 3), "(B=2, V=5, T=1) LogitsType"),
    "layer_norm": (lambda x: F.layer_norm(x, (5,)), AXES),
    "batch_norm": (lambda x: F.batch_norm(x.mT, None, None, training=True), "(B=2, V=5, T=3)"),
    "embedding": (lambda x: F.embedding(x.argmax(-1), x.new_ones(5, 7)), "(B=2, T=3, 7)"),
    "a table": (lambda x: x.new_ones(5, 7)[x.argmax(-1)], "(B=2, T=3, 7)"),
    "an LSTM": (lambda x: nn.LSTM(5, 7, batch_first=True, device=x.device)(x)[0], "(B=2, T=3, 7)"),
    "its state": (lambda x: nn.GRU(5, 7, batch_first=True, device=x.device)(x)[1], "(1, B=2, 7)"),
    "matmul": (lambda x: x @ x.mT, "(B=2, T=3, T=3)"),
    "matmul with a vector": (lambda x: x @ x.new_ones(5), "(B=2, T=3)"),
    "matmul from the left": (lambda x: x.new_ones(7, 3) @ x, "(B=2, 7, V=5)"),
    "baddbmm": (lambda x: torch.baddbmm(x.new_ones(1), x.mT, x), "(B=2, V=5, V=5)"),
    "einsum": (lambda x: torch.einsum("btv,bsv->tbs", x, x), "(T=3, B=2, T=3)"),
    "einsum with dots": (lambda x: torch.einsum("...v,vd", x, x.new_ones(5, 7)), "(B=2, T=3, 7)"),
    "einsum as a transpose": (lambda x: torch.einsum("btv->vtb", x), "(V=5, T=3, B=2) LogitsType"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), AXES),
    "a bias": (lambda x: x.new_ones(5) + x, SAME),
    "a broadcast": (lambda x: x.sum((1, 2))[:, None] * x[0, :, 0], "(B=2, T=3)"),
    "masked_fill": (lambda x: x.masked_fill(x < 0, -torch.inf), SAME),
    "where": (lambda x: torch.where(x > 0, x, torch.zeros_like(x)), SAME),
    "where, of two meanings": (lambda x: torch.where(x > 0, x, x.sigmoid()), AXES),
    "a comparison": (lambda x: x > 0, AXES),
    "cat": (lambda x: torch.cat([x, x[:, :1]], 1), "(B=2, T=4, V=5) LogitsType"),
    "cat of two meanings": (lambda x: torch.cat([x, x.sin()], dim=-1), "(B=2, T=3, V=10)"),
    "hstack": (lambda x: torch.hstack([x, x[:, :1]]), "(B=2, T=4, V=5) LogitsType"),
    "vstack": (lambda x: torch.vstack([x, x[:1]]), "(B=3, T=3, V=5) LogitsType"),
    "vstack of vectors": (lambda x: torch.vstack([x[0, 0], x[1, 0]]), "(2, V=5) LogitsType"),
    "pad_sequence": (lambda x: nn.utils.rnn.pad_sequence([x[0], x[1, :2]]), "(T=3, 2, V=5) LogitsType"),
    "bilinear": (lambda x: F.bilinear(x, x, x.new_ones(4, 5, 5)), "(B=2, T=3, 4)"),
    "stack": (lambda x: torch.stack([x, x], 1), "(B=2, 2, T=3, V=5) LogitsType"),
    "pad": (lambda x: F.pad(x, (0, 0, 1, 0)), "(B=2, T=4, V=5) LogitsType"),
    "repeat": (lambda x: x.repeat(2, 1, 1), "(B=4, T=3, V=5) LogitsType"),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, dim=1), "(B=2, T=6, V=5) LogitsType"),
    "a list": (lambda x: x[:, :, [0, 2]], "(B=2, T=3, 2) LogitsType"),
    "complex pairs": (lambda x: torch.view_as_real(torch.polar(x, x)), "(B=2, T=3, V=5, 2)"),
    "windows": (lambda x: x.unfold(1, 2, 1), "(B=2, T=2, V=5, 2)"),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x[:, :1], dim=-1), "(B=2, T=3)"),
    "cdist": (lambda x: torch.cdist(x, x[:, :2]), "(B=2, T=3, T=2)"),
    "outer": (lambda x: torch.outer(x[:, 0, 0], x[0, 0]), "(B=2, V=5)"),
    "topk": (lambda x: x.topk(2).values, "(B=2, T=3, 2)"),
    "sigmoid": (torch.sigmoid, f"{AXES} ProbsType"),
    "one minus a sigmoid": (lambda x: 1 - x.sigmoid(), f"{AXES} ProbsType"),
    "a scaled sigmoid": (lambda x: 30 * x.sigmoid(), AXES),
    "logsumexp": (lambda x: x - x.logsumexp(-1, keepdim=True), f"{AXES} LogprobsType"),
    "a mixture": (lambda x: 0.5 * x.softmax(-1) + 0.5 * x.softmax(-1), f"{AXES} ProbsType"),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_operation_gives_its_result_the_right_type(name, device, mode):
    operation, expected = OPERATIONS[name]
    with mode():
        assert after(operation, device=device) == expected


def test_a_scalar_keeps_its_meaning():
    def operation(x):
        return x.transpose(0, -1).squeeze(0).permute(()).sum(0).T.unsqueeze(0)[0].softmax(0)

    assert after(operation, spec("", LogitsType), ()) == "() ProbsType"


def test_skipping_samples_loses_their_rate():
    audio = spec("B T", AudioSignal(16000))
    assert after(lambda x: x[:, ::2], audio, (2, 8)) == "(B=2, T=4)"
    assert after(lambda x: x.view(2, 4, 2).mean(-1), audio, (2, 8)) == "(B=2, 4)"
    assert after(lambda x: x.repeat_interleave(2, 1), audio, (2, 8)) == "(B=2, T=16)"
    assert after(lambda x: x[::2], audio, (2, 8)) == "(B=1, T=8) AudioSignal(freq=16000)"


@st.composite
def rearrangements(draw, rank):
    """An operation that leaves the size of each axis that it keeps."""
    axis = st.integers(-rank, rank - 1)
    first, second, order = draw(axis), draw(axis), draw(st.permutations(range(rank)))
    count = draw(st.integers(1, rank))
    index = draw(st.lists(st.sampled_from([0, slice(None)]), max_size=rank))
    for extra in draw(st.lists(st.sampled_from([None, ...]), unique=True)):
        index.insert(draw(st.integers(0, len(index))), extra)
    keepdim = draw(st.booleans())
    choices = [
        lambda x: x.transpose(first, second),
        lambda x: x.permute(*order),
        lambda x: x.movedim(first, second),
        lambda x: x.movedim(order[:count], list(range(count))),
        lambda x: x.unsqueeze(first),
        lambda x: x.squeeze(),
        lambda x: x.squeeze(order[:count]),
        lambda x: x.select(first, 0),
        lambda x: x.unbind(first)[0],
        lambda x: x[tuple(index)],
        lambda x: x.sum(order[:count]),
        lambda x: x.max(first, keepdim).values.squeeze(),
        lambda x: x.flatten().view(x.shape),
        lambda x: x * x.amax(first, keepdim=True),
        lambda x: torch.stack([x, x], first).sum(first),
    ]
    return draw(st.sampled_from(choices))


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.data())
def test_each_axis_keeps_its_name_through_any_rearrangement(data):
    sizes = {"B": 2, "T": 3, "H": 5, "W": 7}

    def operation(x):
        for _ in range(4):
            x = data.draw(rearrangements(x.ndim))(x) if x.ndim else x
        return x

    axes = re.findall(r"(?:(\w)=)?(\d)", after(operation, spec("B T H W"), tuple(sizes.values())))
    assert [int(size) for _, size in axes] == [sizes.get(name, 1) for name, _ in axes]


def test_users_can_add_rules(monkeypatch):
    def sigmoid(known, operation):
        return Known(known.axes, ProbsType()) if isinstance(known.elements, LogitsType) else None

    monkeypatch.setitem(RULES, "sigmoid", sigmoid)
    monkeypatch.setitem(RULES, "clamp", keep)
    [violation] = through(LOGITS, lambda x: x.clamp(max=9).sigmoid(), spec("B T V", LogprobsType)).violations
    assert (violation.operations, violation.hint) == (("clamp", "sigmoid"), "x.log()")


def test_a_custom_operator_has_a_rule_only_under_its_full_name(monkeypatch):
    @torch.library.custom_op("flow_tests::clone", mutates_args=())
    def clone(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    assert after(clone) == "(2, 3, 5)"
    monkeypatch.setitem(RULES, "flow_tests::clone", keep)
    assert after(clone) == SAME
