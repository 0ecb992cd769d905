"""Parameters that are not trained, and gradients that are applied twice."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.zoo.program import STEPS, B, D, Program, T, V, bug, classes, features, perceptron, sgd, sound


@bug("not optimised")
def layers_in_a_plain_list(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [nn.Linear(D, D) for _ in range(2)]
            self.layers, self.head = layers if bug else nn.ModuleList(layers), nn.Linear(D, V)

        def forward(self, input):
            for layer in self.layers:
                input = layer(input).tanh()
            return self.head(input)

    return Program(Model(), features())


@bug("not optimised")
def heads_in_a_plain_dict(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            heads = {"age": nn.Linear(V, 1), "height": nn.Linear(V, 1)}
            self.body, self.heads = perceptron(), heads if bug else nn.ModuleDict(heads)

        def forward(self, input):
            return torch.cat([head(self.body(input)) for head in self.heads.values()], dim=1)

    return Program(Model(), features())


@bug("not optimised")
def a_head_replaced_after_the_optimizer_was_made(bug):
    model = perceptron()
    early = sgd(model)
    model[2] = nn.Linear(32, 3)
    return Program(model, features(), optimizer=early if bug else sgd(model))


@bug("not optimised")
def a_loss_with_weights_of_its_own(bug):
    model, centres, y = perceptron(), nn.Embedding(V, V), classes()
    optimizer = sgd(model) if bug else sgd(model, centres)
    return Program(model, features(), lambda out: F.mse_loss(out, centres(y)), optimizer)


@bug("not optimised")
def groups_for_weight_decay_that_leave_out_the_norms(bug):
    model = nn.Sequential(nn.Linear(D, D), nn.LayerNorm(D), nn.Linear(D, V))
    decayed = [p for p in model.parameters() if p.ndim > 1]
    others = [p for name, p in model.named_parameters() if ("bias" in name if bug else p.ndim == 1)]
    groups = [{"params": decayed}, {"params": others, "weight_decay": 0}]
    return Program(model, features(), optimizer=torch.optim.AdamW(groups))


@bug("not optimised")
def an_optimizer_for_the_model_before_it_was_copied(bug):
    first = perceptron()
    model = copy.deepcopy(first)
    return Program(model, features(), optimizer=sgd(first if bug else model))


@sound("not optimised")
def a_generative_adversarial_pair():
    generator, critic, real = perceptron(D), perceptron(1), torch.randn(B, D)

    def loop():
        for_generator, for_critic = sgd(generator), sgd(critic)
        for _ in range(STEPS):
            for _ in range(5):
                for_critic.zero_grad()
                (critic(generator(torch.randn(B, D))).mean() - critic(real).mean()).backward()
                for_critic.step()
            for_generator.zero_grad()
            (-critic(generator(torch.randn(B, D))).mean()).backward()
            for_generator.step()

    return Program(generator, features(), loop=loop)


@sound("not optimised")
def a_frozen_teacher():
    teacher, inputs = perceptron().requires_grad_(False).eval(), features()
    return Program(perceptron(), inputs, lambda out: F.mse_loss(out, teacher(**inputs)))


@sound("not optimised")
def master_weights_in_full_precision():
    model, inputs = perceptron().bfloat16(), {"input": torch.randn(B, D).bfloat16()}

    def loop():
        masters = {weight: weight.detach().float().requires_grad_() for weight in model.parameters()}
        optimizer = torch.optim.SGD(masters.values(), lr=0.01)
        for _ in range(STEPS):
            model.zero_grad()
            model(**inputs).float().square().mean().backward()
            for weight, master in masters.items():
                master.grad = weight.grad.float()
            optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master)

    return Program(model, inputs, loop=loop)


@sound("not optimised")
def adversarial_training_with_a_gradient_for_the_input():
    model, inputs, y = perceptron(), features(), classes()

    def loop():
        optimizer = sgd(model)
        for _ in range(STEPS):
            x = inputs["input"].clone().requires_grad_()
            F.cross_entropy(model(x), y).backward()
            optimizer.zero_grad()
            F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
            optimizer.step()

    return Program(model, inputs, loop=loop)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(D, D), nn.Linear(D, V)


@bug("no gradient")
def features_that_are_detached(bug):
    class Model(TwoLayers):
        def forward(self, input):
            hidden = self.body(input)
            return self.head(hidden.detach() if bug else hidden)

    return Program(Model(), features())


@bug("no gradient")
def a_layer_whose_result_is_dropped(bug):
    class Model(TwoLayers):
        def forward(self, input):
            hidden = self.body(input).relu()
            return self.head(input if bug else hidden)

    return Program(Model(), features())


@bug("no gradient")
def a_penalty_added_as_a_number(bug):
    class Model(TwoLayers):
        def forward(self, input):
            return self.head(input), self.body(input)

    def loss(outputs):
        main, auxiliary = (output.square().mean() for output in outputs)
        return main + (auxiliary.item() if bug else auxiliary)

    return Program(Model(), features(), loss)


@bug("no gradient")
def a_reentrant_checkpoint_after_a_frozen_embedding(bug):
    class Model(TwoLayers):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(V, D).requires_grad_(False)

        def forward(self, input_ids):
            return self.head(checkpoint(self.body, self.embed(input_ids), use_reentrant=bug))

    return Program(Model(), {"input_ids": classes(B, T)})


@sound("no gradient")
def layers_that_are_dropped_in_turn():
    class Model(nn.ModuleList):
        calls = 0

        def forward(self, input):
            self.calls += self.training
            for at, layer in enumerate(self):
                if not self.training or (self.calls + at) % 3:
                    input = input + layer(input)
            return input

    return Program(Model(nn.Linear(D, D) for _ in range(3)), features())


@sound("no gradient")
def frozen_layers_in_the_optimizer():
    model = perceptron()
    model[0].requires_grad_(False)
    return Program(model, features())


def accumulating(clear):
    """Two batches a step. `clear(model, optimizer)` runs after each step."""
    model, inputs = perceptron(), features()

    def loop():
        optimizer = sgd(model)
        for _ in range(STEPS):
            for half in inputs["input"].chunk(2):
                model(half).square().mean().backward()
            optimizer.step()
            clear(model, optimizer)

    return Program(model, inputs, loop=loop)


@bug("stale gradient")
def no_call_of_zero_grad(bug):
    return accumulating(lambda _, optimizer: None if bug else optimizer.zero_grad())


@bug("stale gradient")
def zero_grad_on_a_part_of_the_model(bug):
    return accumulating(lambda model, _: (model[2] if bug else model).zero_grad())


@bug("stale gradient")
def a_second_optimizer_that_is_never_cleared(bug):
    model, inputs = perceptron(), features()

    def loop():
        body, head = sgd(model[0]), sgd(model[2])
        for _ in range(STEPS):
            body.zero_grad()
            (body if bug else head).zero_grad()
            model(**inputs).square().mean().backward()
            body.step()
            head.step()

    return Program(model, inputs, loop=loop)


@sound("stale gradient")
def gradients_zeroed_in_place():
    return accumulating(lambda _, optimizer: optimizer.zero_grad(set_to_none=False))


@sound("stale gradient")
def gradients_zeroed_through_data():
    return accumulating(lambda model, _: [weight.grad.data.zero_() for weight in model.parameters()])


@bug("wrong number")
def an_epoch_schedule_stepped_at_every_batch(bug):
    model, inputs = perceptron(), features()

    def loop():
        optimizer = sgd(model)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.1)
        for step in range(STEPS):
            optimizer.zero_grad()
            model(**inputs).square().mean().backward()
            optimizer.step()
            if bug or step % 3 == 2:
                schedule.step()

    return Program(model, inputs, loop=loop)
