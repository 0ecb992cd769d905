"""Reads `input_types` and `output_types` while `torch.compile` traces, and guards on what they depend on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from neuraltypes.checking.declarations.guards import DICTS
from neuraltypes.checking.declarations.properties import Attribute, Lesson, freeze, learn
from neuraltypes.checking.plan import ABSENT

if TYPE_CHECKING:
    from neuraltypes.torch_internals.dynamo_variables import Tracer


def traced_sides(tracer: Tracer, sources: Sequence[Any], instance: Any) -> list[Any]:
    """Return what each side declares, given its source and a view of the instance."""
    return [_traced_side(tracer, source, instance) for source in sources]


def _traced_side(tracer: Tracer, source: Any, instance: Any) -> Any:
    if source is None or source is ...:
        return source
    if type(source) in DICTS:  # The decorator's argument.
        return tracer.constant(tracer.reach(source))
    if type(source) is not Attribute:
        frozen = freeze(source)
        tracer.require(lambda: freeze(source) == frozen)
        return source
    key = instance.__class__, source
    if key not in tracer.memo:
        tracer.memo[key] = _class_wide(tracer, source, instance)
    lesson = tracer.memo[key]
    if lesson and not tracer.may_have_changed(subject for subject, _ in lesson.guards.subjects()):
        return lesson.sides[0]
    return tracer.constant(tracer.call(getattr, instance, source.value))


def _class_wide(tracer: Tracer, attribute: Attribute, instance: Any) -> Lesson | None:
    """Return the lesson of a property that reads nothing from its instance, and guard on its facts.

    That takes one guard for all the instances of a class. To trace the property for each would take longer
    than to trace a small layer.
    """
    if type(getattr(instance.__class__, attribute.value, None)) is not property or not tracer.is_input(
        instance
    ):
        return None
    real = tracer.real(instance)
    try:
        lesson = learn(real, [attribute], [getattr(real, attribute.value)])
    except Exception:  # noqa: BLE001 - It may need an attribute that the traced code has set.
        return None
    if lesson.guards.steps or lesson.sides[0] is ABSENT:
        return None
    tracer.require(lesson.guards.hold)
    return lesson
