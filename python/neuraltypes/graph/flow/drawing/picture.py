"""Draws a trace with Graphviz."""

import html
from collections.abc import Iterable
from typing import Any

from neuraltypes.extras import from_extra
from neuraltypes.graph.flow.drawing.folding import Box, Folded, Part, Run
from neuraltypes.graph.flow.tracking.steps import Edge, End
from neuraltypes.running.text import abridged, printable

_INK, _GREY, _BLUE, _GREEN, _RED = "#1f2328", "#6e7781", "#0550ae", "#1a7f37", "#cf222e"
_FONT = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11", "fontcolor": _INK}
_LINES = {
    "meaning": {"color": _GREEN, "penwidth": "1.8"},
    "shape": {"color": _BLUE},
    "nothing": {"color": _GREY, "style": "dashed"},
}
_LEGEND = {"meaning checked": _GREEN, "shape only": _BLUE, "unchecked (dashed)": _GREY, "violation": _RED}
_FILLS = {"typed": ("#ddf4ff", _BLUE), "untyped": ("#f6f8fa", _GREY), "operation": ("white", _GREY)}
_MAX_TEXT = 120


def draw(folded: Folded, suffix: str) -> bytes:
    """Return the picture as the contents of a file with this suffix."""
    with from_extra("graph"):
        import graphviz

    if suffix not in graphviz.FORMATS:
        raise ValueError(
            "the name of a picture must end in .svg, .png, .pdf, .dot or another Graphviz format"
        )
    legend = " &#160; ".join(f'<font color="{color}">{text}</font>' for text, color in _LEGEND.items())
    graph = graphviz.Digraph(
        "flow",
        graph_attr={**_FONT, "ranksep": "0.25", "nodesep": "0.35", "pad": "0.15"},
        node_attr={**_FONT, "height": "0.25", "width": "0.25", "margin": "0.06,0.05"},
        edge_attr={**_FONT, "fontsize": "10", "arrowsize": "0.7"},
    )
    _Drawing(folded).fill(graph)
    graph.attr(label=f"<{legend}>", fontsize="10")
    if suffix in ("dot", "gv"):
        return str(graph.source).encode()
    try:
        return bytes(graph.pipe(format=suffix, quiet=True))
    except graphviz.ExecutableNotFound:
        raise FileNotFoundError(
            "drawing needs Graphviz's program `dot` on the PATH: see https://graphviz.org/download"
        ) from None


class _Drawing:
    """A step that called others is a frame around them, with a node for each port. Any other is one node."""

    def __init__(self, folded: Folded) -> None:
        self._folded = folded
        # The model's own inputs are its ports, and need no edge unless they are wrong.
        own = {edge for part in folded.parts if isinstance(part, Box) for edge in part.steps[0].inputs}
        self._edges = [edge for edge, *_ in folded.edges() if edge not in own or edge.connection.violation]
        self._numbers: dict[object, int] = {}
        self._ports: dict[Box, dict[str, End]] = {}
        self._faulty = {self._node(edge.target) for edge in self._edges if edge.connection.violation}
        self._loose: dict[Box, list[str]] = {}
        """For each box, the dots that stand for those of its inputs that come from no port."""
        for edge in self._edges:
            for end in filter(None, (edge.source, edge.target)):
                self._ports.setdefault(folded.box_of[end.step], {})[self._node(end)] = end
            if edge.source is None:
                self._loose.setdefault(folded.box_of[edge.target.step], []).append(self._name(edge))

    def fill(self, graph: Any) -> None:
        self._parts(graph, self._folded.parts)
        for edge in self._edges:
            self._edge(graph, edge)

    def _name(self, thing: object) -> str:
        return f"n{self._numbers.setdefault(thing, len(self._numbers))}"

    def _node(self, end: End) -> str:
        box = self._folded.box_of[end.step]
        return self._name((box, end.side, end.port) if _is_frame(box) else box)

    def _parts(self, graph: Any, parts: list[Part]) -> None:
        for part in parts:
            for dot in self._loose.get(part, ()) if isinstance(part, Box) else ():
                graph.node(dot, "", shape="point", width="0.06", color=_GREY)
            if isinstance(part, Run):
                with graph.subgraph(name=f"cluster_{self._name(part)}") as frame:
                    label = _label([_line(f"\N{MULTIPLICATION SIGN} {part.times}", bold=True)])
                    frame.attr(label=label, labeljust="r", style="rounded,dashed", color=_GREY)
                    self._parts(frame, part.parts)
            elif _is_frame(part):
                with graph.subgraph(name=f"cluster_{self._name(part)}") as frame:
                    self._frame(frame, part)
            else:
                step, node = part.steps[0], self._name(part)
                fill, color = (
                    ("#ffebe9", _RED) if node in self._faulty or step.problems else _FILLS[step.kind]
                )
                shape = "ellipse" if step.kind == "operation" else "box"
                graph.node(
                    node, _title(part), shape=shape, style="rounded,filled", fillcolor=fill, color=color
                )

    def _frame(self, frame: Any, box: Box) -> None:
        step = box.steps[0]
        color = _RED if step.problems else _FILLS[step.kind][1]
        frame.attr(label=_title(box, "right"), labeljust="r", style="rounded", color=color)
        for node, end in self._ports.get(box, {}).items():
            ink = _RED if node in self._faulty else _GREY
            frame.node(node, _label([_line(end.port)]), shape="box", color=ink, height="0.2", margin="0.03,0")
        self._parts(frame, box.parts)

    def _edge(self, graph: Any, edge: Edge) -> None:
        source, target, found = edge
        lines = [_line(text) for text in found.tensor.replace(") ", ")\n", 1).split("\n", 1) if text]
        style = _LINES[found.checked]
        if found.operations:
            lines.insert(0, _line(abridged(found.operations), _GREY))
        if (
            target.step.kind != "operation"
            and len(target.step.inputs) > 1
            and not _is_frame(self._folded.box_of[target.step])
        ):
            lines.append(_line(f"as {target.port}", _GREY))
        if found.violation:
            lines.append(_line(found.violation.problem, _RED, bold=True))
            style = {"color": _RED, "penwidth": "2.4"}
        start = self._node(source) if source else self._name(edge)
        graph.edge(start, self._node(target), _label(lines, "left") if lines else "", **style)


def _is_frame(box: Box) -> bool:
    return bool(box.parts or box.steps[0].outputs)


def _title(box: Box, align: str = "center") -> str:
    step = box.steps[0]
    function = step.function.removesuffix(".forward")
    names = [_line(box.path, bold=True), _line(function)] if box.path else [_line(function, bold=True)]
    return _label([*names, *(_line(problem, _RED) for problem in step.problems)], align)


def _line(text: str, color: str = _INK, bold: bool = False) -> str:
    """Return a line of a label. Whatever is in `text` is shown, never interpreted."""
    shown = printable(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "...")
    # Graphviz replaces escapes such as `\N` even in HTML labels.
    escaped = html.escape(shown).replace("\\", "\\\\") or " "
    return f'<font color="{color}">{f"<b>{escaped}</b>" if bold else escaped}</font>'


def _label(lines: Iterable[str], align: str = "center") -> str:
    rows = "".join(
        f'<tr><td width="4"></td><td align="{align}">{line}</td><td width="4"></td></tr>' for line in lines
    )
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'
