"""`neuraltypes inspect`."""

import math

from neuraltypes.cli.outcomes import Outcome
from neuraltypes.configs import yaml_text
from neuraltypes.models.describing import describe_archive
from neuraltypes.running.text import aligned, counted, printable
from neuraltypes.types.dtypes import dtype_name


def inspect_archive(path: str) -> Outcome:
    """Describe an archive. Nothing that it names is imported or built."""
    info = describe_archive(path)
    tensors = {name: {"shape": [*t.shape], "dtype": dtype_name(t.dtype)} for name, t in info.tensors.items()}
    values = sum(math.prod(tensor.shape) for tensor in info.tensors.values())
    writer = "NeMo's" if info.format_version is None else f"version {info.format_version}"
    if info.container == "safetensors":
        writer = "safetensors" if info.format_version is None else f"{writer}, in safetensors"
    sections = {
        "Config": yaml_text.render(dict(info.config)).decode(),
        counted(len(info.artifacts), "artifact"): aligned(
            (name, counted(size, "byte")) for name, size in info.artifacts.items()
        ),
        f"{counted(len(tensors), 'tensor')} with {counted(values, 'value')}": aligned(
            (name, f"{tensor['dtype']}{tensor['shape']}") for name, tensor in tensors.items()
        ),
    }
    lines = [f"Class   {info.model_class or 'not recorded'}", f"Format  {writer}"]
    for title, body in sections.items():
        lines += ["", title, *(f"  {line}" for line in body.splitlines())]
    data = {
        "class": info.model_class,
        "format_version": info.format_version,
        "container": info.container,
        "config": info.config,
        "artifacts": info.artifacts,
        "tensors": tensors,
    }
    return Outcome(True, "\n".join(map(printable, lines)), data)
