"""The config that an object keeps in `self.cfg` or `self._cfg`, without its constructor's own edits.

Changes to that config are saved. But a constructor that runs `cfg.pop("scale")` or `cfg.width *= 2` would
build another model from what it has left behind. So its edits are told from later ones, and undone.
"""

import inspect
import weakref
from types import FrameType
from typing import Any

from neuraltypes.configs import origins
from neuraltypes.configs.constructors import takes
from neuraltypes.configs.flattening import flatten
from neuraltypes.configs.notes import Flat, note_at, notes_in
from neuraltypes.configs.values import is_missing
from neuraltypes.torch_internals.call_events import on_calls


def flat(model: Any, cls: type) -> Flat | None:
    """The kept config, flattened, or None if the object keeps none."""
    if (kept := _kept(model, cls)) is None:
        return None
    edits = vars(model).get("_cfg_edits")
    return _undone(flatten(kept), *edits) if edits else flatten(kept)


def watch_constructor(model: Any, origin: origins.Origin, name: str) -> None:
    """Call this before `__init__`. When that returns, the model records what became of the argument.

    A metaclass would conflict with users' own, and a wrapper would hide the constructor's callers from
    Lightning's `save_hyperparameters`.
    """
    code = getattr(inspect.unwrap(type(model).__init__), "__code__", None)
    if code is None or not code.co_argcount:
        return
    given = origin[0][name], note_at(origin[1], name)

    def ended(frame: FrameType) -> None:
        if (built := alive()) is not None and frame.f_locals.get(code.co_varnames[0]) is built:
            subscription.remove()
            _record_edits(built, name, given)

    alive = weakref.ref(model, lambda _: subscription.remove())  # `__init__` may never run
    subscription = on_calls(code, ended=ended)


def _record_edits(model: Any, name: str, given: Flat) -> None:
    # This avoids properties, which may fail if the constructor has raised.
    kept = vars(model).get("_cfg", vars(model).get("cfg") if name == "cfg" else None)
    left = flatten(kept)[0]
    # A kept config that has gained one of these keys describes the whole call, not this argument.
    if isinstance(left, dict) and not {"_target_", name} & (left.keys() - given[0].keys()):
        left = origins.scrubbed(({name: left}, {}), type(model))[0][name]
        if _undone((left, None), left, given)[0] != left:
            vars(model)["_cfg_edits"] = left, given


def _kept(model: Any, cls: type) -> object:
    kept = getattr(model, "_cfg", None)
    return getattr(model, "cfg", None) if kept is None and takes(cls, "cfg") else kept


def _undone(kept: Flat, left: Any, given: Flat) -> Flat:
    """`kept` with `given` wherever it still is as the constructor `left` it.

    What the constructor has added, filled in or set to None stays, since it may be meant for the archive.
    """
    (values, note), (before, before_note) = kept, given
    if not all(isinstance(each, dict) for each in (values, left, before)):
        is_overwritten = left != before and None not in (left, before) and not is_missing(before)
        return given if is_overwritten and values == left and _is_whole(given) else kept
    flats = {}
    for key in before | values:
        now, old = (values.get(key), note_at(note, key)), (before.get(key), note_at(before_note, key))
        if key in values:
            flats[key] = _undone(now, left[key], old) if key in left and key in before else now
        elif key not in left and _is_whole(old):
            flats[key] = old
    items = {str(key): inner for key, (_, inner) in flats.items() if inner}
    return {key: value for key, (value, _) in flats.items()}, (note or {"type": "dict"}) | {"items": items}


def _is_whole(value: Flat) -> bool:
    return all(note["type"] != "unstored" for note in notes_in(value[1]))
