"""Other values for inputs and weights, which a model that takes the given ones should take too."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuraltypes.running.roles import usual_port
from neuraltypes.running.tensor_layouts import Layout
from neuraltypes.verification.runner import Runner, Values


def starting_values(runner: Runner) -> Values:
    """Return the inputs, with random numbers in the place of constant tensors, which hide most faults."""
    values = dict(runner.values)
    generator = torch.Generator().manual_seed(runner.seed)
    for name, layout in runner.inputs.items():
        tensor = values[name]
        is_dummy = tensor.is_floating_point() and tensor.numel() > 1 and tensor.amin() == tensor.amax()
        if is_dummy and layout.role == "data" and (layout.batch or layout.time):
            values[name] = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
    return values


def varied(
    runner: Runner,
    tensor: Tensor,
    layout: Layout,
    axes: tuple[int, ...],
    seed: int,
    reserved: frozenset[int] = frozenset(),
) -> Tensor:
    """Return a tensor that differs from `tensor` wherever it safely can.

    Along `axes` the values are interchangeable. Even seeds lean high and odd ones low, so that
    thresholds get crossed both ways.
    """
    generator = torch.Generator().manual_seed(seed)
    if tensor.numel() == 0 or layout.role == "geometry":
        return tensor
    if tensor.is_complex():
        return torch.complex(
            *(varied(runner, part, layout, axes, seed) for part in (tensor.real, tensor.imag))
        )
    if tensor.is_floating_point():
        tensor = tensor.nan_to_num(0, torch.inf, -torch.inf)
    if layout.role == "mask":
        return _other_mask(tensor, layout, axes)
    if layout.role == "data" and tensor.is_floating_point() and not _is_discrete(tensor):
        return _other_numbers(tensor, generator, high=seed % 2 == 0)
    if layout.role in ("positions", "segments"):
        return rolled(tensor, axes)
    drawn = _other_discrete_values(tensor, axes, generator)
    usual = usual_port(layout.name)
    has_two_tokens = usual is not None and usual.role == "ids" and [*map(int, tensor.aminmax())] == [0, 1]
    if has_two_tokens and _vocabulary(runner) > 2:
        # Swapping two tokens may leave their counts, and so a pooled output, as they were.
        drawn = tensor + 1
    if layout.role == "labels":
        return _keeping_special(tensor, drawn, tensor < 0, drawn < 0, tensor >= 0)
    if layout.role == "ids" and (special := reserved.union(*runner.special_tokens.values())):
        pad = runner.special_tokens["pad"]
        is_fixed, is_special = _among(tensor, special - pad), _among(tensor, special)
        return _keeping_special(tensor, drawn, is_fixed, _among(drawn, special), ~is_special)
    return drawn


def _vocabulary(runner: Runner) -> int:
    """Return the size of the model's smallest embedding table."""
    tables = (module for module in runner.model.modules() if isinstance(module, nn.Embedding))
    return min((table.num_embeddings for table in tables), default=0)


def _among(tensor: Tensor, tokens: frozenset[int]) -> Tensor:
    return torch.isin(tensor, torch.tensor(list(tokens), dtype=torch.long, device=tensor.device))


def _keeping_special(
    tensor: Tensor, drawn: Tensor, is_fixed: Tensor, is_unfit: Tensor, is_ordinary: Tensor
) -> Tensor:
    """Leave ignored labels and special tokens where they are, and make no new ones."""
    if not is_ordinary.any() or (ordinary := tensor[is_ordinary]).min() == ordinary.max():
        return drawn  # So few values would leave nothing to change.
    other = torch.where(tensor == ordinary.max(), ordinary.min(), ordinary.max())
    return torch.where(is_fixed, tensor, torch.where(is_unfit, other, drawn))


def rolled(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Give each sample or step its neighbour's values, which are sure to be valid inputs."""
    return tensor.roll([1] * len(axes), axes) if axes else tensor


def _is_discrete(tensor: Tensor) -> bool:
    return torch.equal(tensor, tensor.round()) or not bool(tensor.sum(dtype=torch.float32).isfinite())


def _other_numbers(tensor: Tensor, generator: torch.Generator, high: bool) -> Tensor:
    """Go past the extremes, to move any maximum, but keep the sign and stay within [-1, 1] if they do."""
    least, most = (float(bound) for bound in tensor.aminmax())
    limit = 1.0 if max(-least, most) <= 1 else torch.finfo(tensor.dtype).max
    middle = (least + most) / 2
    start, end = (middle, max(2 * most, most / 2)) if high else (min(2 * least, least / 2), middle)
    start, end = max(start, -limit), min(end, limit)
    return torch.empty(tensor.shape, device="cpu").uniform_(start, end, generator=generator).to(tensor)


def _other_discrete_values(tensor: Tensor, axes: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw each value from its own column, since another column may have another vocabulary."""
    front = tuple(range(len(axes)))
    moved = tensor.movedim(axes, front)
    columns = moved.flatten(0, len(axes) - 1) if axes else moved[None]
    rows = torch.randint(len(columns), columns.shape, generator=generator, device="cpu").to(tensor.device)
    drawn, least, most = columns.gather(0, rows), columns.amin(0), columns.amax(0)
    drawn = torch.where(drawn != columns, drawn, torch.where(columns == most, least, most))
    if torch.equal(drawn, columns):
        drawn = (
            ~columns if columns.dtype is torch.bool else torch.where(columns > 0, columns - 1, columns + 1)
        )
    return drawn.view(moved.shape).movedim(front, axes)


def _other_mask(mask: Tensor, layout: Layout, axes: tuple[int, ...]) -> Tensor:
    """Take the neighbour's mask. If all masks are alike, change the last step."""
    other = rolled(mask, axes).clone()
    steps = [at for at in layout.time or range(mask.ndim) if at not in axes and mask.shape[at] > 1]
    if steps and torch.equal(other, mask) and torch.equal(mask, mask.bool().to(mask.dtype)):
        last = other.select(steps[-1], -1)
        last.copy_(last.logical_not())
    return other


_NEARLY_ZERO = 1e-4
_SMALL = 0.1


def is_nearly_zero(parameter: Tensor) -> bool:
    if is_lazy(parameter) or parameter.numel() == 0 or not parameter.is_floating_point():
        return False
    values = parameter.detach()
    return abs(values[(0,) * values.ndim].item()) < _NEARLY_ZERO and bool(values.abs().max() < _NEARLY_ZERO)


def give_values(parameter: Tensor, generator: torch.Generator) -> None:
    """Point `parameter` at small random values. `Runner.altered` restores the old ones."""
    fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
    values = torch.randn(parameter.shape, generator=generator, device="cpu") * _SMALL / fan_in**0.5
    parameter.data = values.to(parameter.device, parameter.dtype)
