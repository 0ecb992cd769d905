"""Reads `ignore=`, and tells which findings it covers."""

from collections.abc import Iterable
from pathlib import PurePath

from neuraltypes.graph.flow.findings import RULE_NAMES, Finding


class Ignored:
    """Rules that are not reported, each everywhere or at one place."""

    def __init__(self, items: Iterable[str | tuple[str, str]] = ()) -> None:
        self._pairs = [_read(item) for item in ([items] if isinstance(items, str) else items)]

    def __or__(self, other: Ignored) -> Ignored:
        return Ignored((*self._pairs, *other._pairs))

    def __call__(self, finding: Finding) -> bool:
        return self.covers(finding.rule, finding.location, finding.module)

    def covers(self, rule: str, location: str | None = None, path: str = "") -> bool:
        """Tell whether `rule` is ignored at a line, or for the module or parameter that `path` names."""
        places = (place for ignored, place in self._pairs if ignored == rule)
        return any(not place or _is_at(location, place) or f".{place}." in f".{path}." for place in places)


def _read(item: object) -> tuple[str, str]:
    match item:
        case str():
            rule, _, place = item.partition("@")
        case (str(rule), str(place)):
            pass
        case _:
            raise TypeError(f"ignore takes rules and (rule, place) pairs, not {item!r}")
    if rule not in RULE_NAMES:
        raise ValueError(
            f"there is no rule {rule!r} to ignore; the rules are {', '.join(map(repr, RULE_NAMES))}"
        )
    return rule, place


def _is_at(location: str | None, place: str) -> bool:
    """`place` may leave out the line, and any leading directories."""
    ending = PurePath(place).parts
    forms = (location, location.rpartition(":")[0]) if location else ()
    return any(PurePath(form).parts[-len(ending) :] == ending for form in forms)
