"""The README's chart: overhead per call, beside the peers."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.contenders import Contender
from benchmarks.results import Result

# With fresh outputs, as a real layer returns: tagging a new tensor costs more than retagging an old one.
PANELS = {
    "cold: after a transformer layer": "Between real layers, with cold caches: 1 input, 1 output",
    "calls: module(x, n), fresh outputs": "module(x, n) in a hot loop: 2 inputs, 2 outputs (NeMo by keyword)",
    "sizes: fresh output": "Named sizes and dtypes in a hot loop: 3 inputs, 1 output",
}
OURS, OTHERS, INK = "#1f6feb", "#afb8c1", "#1f2328"
# Text stays text, and ids do not vary, so that the file changes only where the figures do.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "overhead", "font.size": 10, "text.color": INK}


def draw(results: Mapping[str, Mapping[Contender, Result]], path: Path) -> None:
    """Write one panel of bars for each of `PANELS`, each on a linear scale of its own."""
    with matplotlib.rc_context(STYLE):
        # The white margin makes it a card, which reads on a dark page too.
        figure = Figure(figsize=(8.4, 6.4), layout=ConstrainedLayoutEngine(w_pad=0.2, h_pad=0.14))
        figure.suptitle("Time added to each call (shorter is better)", x=0.024, ha="left", weight="bold")
        heights = [len(results[name]) for name in PANELS]
        panels = figure.subplots(len(PANELS), height_ratios=heights)
        for axes, (name, title) in zip(panels, PANELS.items(), strict=True):
            _draw_panel(axes, title, results[name])
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, title: str, results: Mapping[Contender, Result]) -> None:
    ranked = sorted(results, key=lambda contender: results[contender].value, reverse=True)
    bars = axes.barh(
        [contender.name.replace("ours", "neuraltypes") for contender in ranked],
        [results[contender].value for contender in ranked],
        color=[OURS if contender.name.startswith("ours") else OTHERS for contender in ranked],
        height=0.7,
    )
    values = axes.bar_label(bars, [str(results[contender]) for contender in ranked], padding=4)
    for contender, *texts in zip(ranked, axes.get_yticklabels(), values, strict=True):
        if contender.name.startswith("ours"):
            for text in texts:
                text.set(color=OURS, weight="bold")
    axes.set_title(title, loc="left", fontsize=10, style="italic")
    axes.set_xticks([])
    axes.margins(x=0.12)
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
