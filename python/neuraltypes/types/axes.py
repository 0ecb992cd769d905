"""What the axes of a tensor stand for."""

from enum import Enum

from neuraltypes.types.interning import Interned


class AxisKindAbstract(Enum):
    """Subclass this to define kinds of axes of your own.

    Examples:
        >>> from neuraltypes import AxisKindAbstract, AxisType, NeuralType
        >>> class Graph(AxisKindAbstract):
        ...     Node = 0
        >>> print(NeuralType(["B", AxisType(Graph.Node)]))
        (B, Node)
    """


class AxisKind(AxisKindAbstract):
    """The built-in kinds of axes.

    Examples:
        >>> from neuraltypes import AxisKind
        >>> AxisKind.from_str("T") is AxisKind.Time
        True
    """

    Batch = 0
    Time = 1
    Dimension = 2
    Channel = 2
    Width = 3
    Height = 4
    Any = 5
    Sequence = 6
    FlowGroup = 7
    Singleton = 8

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__

    def t_with_string(self, text: str) -> bool:
        """Tell whether `text` is this kind's name between `t_` and `_`."""
        return text == f"t_{self}_"

    @staticmethod
    def from_str(label: str) -> AxisKind:
        """Return the kind for a label such as `"B"`, `"time"` or `"T_text"`, in any case."""
        word = label.strip().lower()
        if word.startswith("t_") and word != "t_":
            return AxisKind.Time
        if word not in _KINDS:
            known = ", ".join(labels[0] for labels in _LABELS.values())
            raise ValueError(f"unknown axis label {label!r}: use one of {known}, or spec() for other names")
        return _KINDS[word]


_LABELS: dict[AxisKindAbstract, tuple[str, ...]] = {
    AxisKind.Batch: ("B", "N", "batch"),
    AxisKind.Time: ("T", "time"),
    AxisKind.Dimension: ("D", "C", "channel"),
    AxisKind.Width: ("W", "width"),
    AxisKind.Height: ("H", "height"),
    AxisKind.Singleton: ("S", "singleton"),
    AxisKind.Sequence: ("seq", "sequence"),
    AxisKind.FlowGroup: ("flowgroup",),
    AxisKind.Any: ("any",),
}
_KINDS = {label.lower(): kind for kind in AxisKind for label in _LABELS[kind]}


class AxisType(Interned):
    """One axis of a `NeuralType`.

    Args:
        kind: What the axis stands for.
        size: Its size, if that is fixed.
        is_list: NeMo's mark for an axis that is a Python list. It only takes part in comparing two types.

    Examples:
        >>> from neuraltypes import AxisKind, AxisType, NeuralType
        >>> print(NeuralType(["B", AxisType(AxisKind.Dimension, 80)]))
        (B, D=80)
    """

    def __init__(
        self, kind: AxisKindAbstract = AxisKind.Any, size: int | None = None, is_list: bool = False
    ) -> None:
        if is_list and size is not None:
            raise ValueError("a list axis cannot have a fixed size")
        self.kind = kind
        self.size = size
        self.is_list = bool(is_list)

    @property
    def label(self) -> str:
        """The axis as messages show it, such as `B` or `D=80`."""
        name = _LABELS[self.kind][0] if self.kind in _LABELS else getattr(self.kind, "name", str(self.kind))
        return name if self.size is None else f"{name}={self.size}"

    def __repr__(self) -> str:
        size = "" if self.size is None else f":{self.size}"
        return f"{self.kind}{size}{'_listdim' if self.is_list else ''}"
