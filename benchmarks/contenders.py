"""Who is measured, and in which process."""

from dataclasses import dataclass

# The backend is chosen at import, so each has a process. The peers have a third, because importing
# neuraltypes puts a property on Tensor that would slow NeMo's own tagging.
PROCESSES = {
    "native": {"NEURALTYPES_BACKEND": "native", "BENCHMARK_LIBRARY": "neuraltypes"},
    "python": {"NEURALTYPES_BACKEND": "python", "BENCHMARK_LIBRARY": "neuraltypes"},
    "peers": {"BENCHMARK_LIBRARY": "nemo"},
}


@dataclass(frozen=True)
class Contender:
    """One way of doing a case. A file of cases may add its own, such as `Contender("torch.save")`."""

    name: str
    process: str = "native"


NATIVE = Contender("ours")
PYTHON = Contender("ours, pure Python", "python")
SPEC = Contender("ours, spec")
JAXTYPING_ANNOTATIONS = Contender("ours, jaxtyping syntax")

NEMO = Contender("NeMo", "peers")
JAXTYPING = Contender("jaxtyping + beartype", "peers")
DLTYPE = Contender("dltype", "peers")
PEERS = (NEMO, JAXTYPING, DLTYPE)

WRAPS = Contender("empty functools.wraps")
ASSERTS = Contender("hand-written asserts")
