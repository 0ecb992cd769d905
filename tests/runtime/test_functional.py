"""The transforms of `torch.func`, alone and composed, over a whole typed model."""

import pytest
import torch
from probes import rejection
from tagger import Miswired, Tagger, Unchecked, batch, loss_of
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx


def parameter_gradients(model, x, lengths):
    def loss(weights):
        return loss_of(func.functional_call(model, weights, (x, lengths)))

    return func.grad(loss)(dict(model.named_parameters()))


def gradients_for_each_example(model, x, lengths):
    return func.vmap(lambda x, length: parameter_gradients(model, x[None], length[None]))(x, lengths)


def ensemble(model, x, lengths):
    weights, _ = func.stack_module_state([model, type(model)()])
    return func.vmap(lambda one: func.functional_call(model.to("meta"), one, (x, lengths)))(weights)


def jvp(model, x, lengths):
    return func.jvp(lambda x: model(x, lengths), (x,), (torch.ones_like(x),))


def vjp(model, x, lengths):
    logits, pull_back = func.vjp(lambda x: model(x, lengths), x)
    return pull_back(logits)


def hessian(model, x, lengths):
    return func.hessian(lambda x: loss_of(model(x, lengths)))(x)


def linearize(model, x, lengths):
    return func.linearize(lambda x: model(x, lengths), x)[1](x)


def functionalize(model, x, lengths):
    return func.functionalize(model)(x, lengths)


def vmap_in_inference_mode(model, x, lengths):
    with torch.inference_mode():
        return func.vmap(model, in_dims=(0, None))(torch.stack([x, -x]), lengths)


def functionalize_in_inference_mode(model, x, lengths):
    with torch.inference_mode():
        return functionalize(model, x.clone(), lengths.clone())


def make_fx_in_inference_mode(model, x, lengths):
    with torch.inference_mode():
        return make_fx(model)(x.clone(), lengths.clone())(x, lengths)


WITH_VERSIONS = [
    parameter_gradients,
    gradients_for_each_example,
    ensemble,
    jvp,
    vjp,
    hessian,
    linearize,
    functionalize,
]
"""Outside inference mode, where each tensor has the version counter that tells whether its tag holds."""
every_transform = pytest.mark.parametrize(
    "transform",
    [*WITH_VERSIONS, vmap_in_inference_mode, functionalize_in_inference_mode, make_fx_in_inference_mode],
)


@every_transform
def test_the_result_is_that_of_the_unchecked_model(transform):
    torch.testing.assert_close(
        transform(Tagger(), *batch()), transform(Unchecked(), *batch()), rtol=0, atol=0
    )


@every_transform
def test_a_wrong_dtype_is_rejected(transform):
    x, lengths = batch()
    assert rejection(transform, Tagger(), x, lengths.float()).port == "lengths"


@pytest.mark.parametrize("transform", WITH_VERSIONS)
def test_a_miswired_model_is_rejected(transform):
    assert rejection(transform, Miswired(), *batch()).port == "encoded"
