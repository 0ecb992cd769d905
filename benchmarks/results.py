"""A measured figure, and how it reads."""

from dataclasses import dataclass

_SCALES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B")],
}


@dataclass(frozen=True)
class Result:
    """A value and its unit. `margin` is the half-width of its 95% confidence interval, where known."""

    value: float
    unit: str
    margin: float = 0.0

    def __str__(self) -> str:
        if self.unit == "%":
            return f"{self.value:.2f} ± {self.margin:.2f}%" if self.margin else f"{self.value:g}%"
        scales = _SCALES.get(self.unit, [(1.0, self.unit)])
        scale, name = next((step for step in scales if abs(self.value) >= step[0]), scales[-1])
        return f"{rounded(self.value / scale)} {name}"


def rounded(number: float) -> str:
    """Three significant digits, never in exponent form."""
    return f"{float(f'{number:.3g}'):,g}"
