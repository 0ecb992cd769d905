"""Lets plain Python look at the values of the code that Dynamo is tracing.

Dynamo represents each value by a `VariableTracker`. Every read goes through Dynamo's own model of Python, so
it installs the same guards as traced code would, and the graph is recompiled when an answer changes.
"""

import contextlib
import functools
import operator
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, is_constant_source
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.tensor import SymNodeVariable

__all__ = ["InterfaceChanged", "Tracer", "Variable", "comptime", "decide"]

Variable = Any

# A guard finds its value by a path of attributes. These two give our own objects and conditions such a path.
_objects = ModuleType(f"{__name__}.objects")
_conditions = type("Conditions", (), {})()


class InterfaceChanged(BaseException):
    """Dynamo did not behave as expected. No `except Exception` may take this for a fault of the model."""


def _uses_internals[F: Callable[..., Any]](function: F) -> F:
    """Turn a failure in the use of Dynamo's internals into `InterfaceChanged`.

    Dynamo's own exceptions steer the trace, and pass. So do those from the rest of this package, which traced
    code can call back into, such as the error for a bad shape.
    """

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TorchDynamoException:
            raise
        except Exception as error:
            modules = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            if [name for name in modules if name.startswith("neuraltypes.")][-1] != __name__:
                raise
            raise InterfaceChanged from error

    return guarded  # type: ignore[return-value]


def _methods_use_internals[T](cls: type[T]) -> type[T]:
    for name, member in vars(cls).items():
        if isinstance(member, FunctionType):
            setattr(cls, name, _uses_internals(member))
    return cls


@_uses_internals
def decide(unequal: torch.SymBool) -> bool:
    """Return whether two sizes differ, and have the code traced again when the answer may be another.

    An ordinary guard that a dynamic size equals a static one would make it static, which `mark_dynamic`
    forbids. So that guard is put on the input's size directly, and the graph stays as it is.
    """
    node: Any = unequal.node
    if not node.hint and len(symbols := node.expr.free_symbols) == 1:
        sources = node.shape_env.var_to_sources.get(*symbols)
        if sources and not sources[0].is_ephemeral() and all(side.is_polynomial() for side in node.expr.args):
            install_guard(sources[0].make_guard(GuardBuilder.EQUALS_MATCH))
            return False
    return bool(unequal)


def _is_unread_text(variable: Variable) -> bool:
    """Tell whether this is text, or a list of it, with no guard yet. A guard would cause recompiles."""
    if variable.is_realized():
        return False
    value = variable.peek_value()
    items = value if type(value) in (list, tuple) and value else [value]
    return all(isinstance(item, str | bytes) for item in items)


def _is_plain(tensor: Variable) -> bool:
    """Tell whether Dynamo can use our properties on it. It cannot if there is a `__torch_function__`."""
    return type(tensor) is variables.TensorVariable


@_methods_use_internals
class Tracer:
    """The trace in progress."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._graph = self._translator.output
        self.on_tensor: Callable[[Variable, torch.Tensor], None] = lambda variable, fake: None
        """Called with each tensor that `view` comes across."""
        self.exporting = bool(self._graph.export or torch.compiler.is_exporting())
        self.memo: dict[Hashable, Any] = vars(self._graph).setdefault("_neuraltypes_memo", {})
        """Keeps things for as long as this graph is being traced."""

    def local(self, name: str) -> Variable:
        """Return a local variable of the frame that is being traced."""
        return self._translator.symbolic_locals[name]

    def frames(self) -> list[tuple[CodeType, str, dict[str, Variable]]]:
        """Return the code, module name and variables of each frame that is being traced, innermost first."""
        frame, found = self._translator, []
        while frame is not None:
            found.append((frame.f_code, frame.f_globals.get("__name__", ""), frame.symbolic_locals))
            frame = frame.parent
        return found

    def break_graph(self, reason: str) -> None:
        self._context.graph_break(reason)

    def may_break(self) -> bool:
        """Tell whether a graph break is allowed here."""
        return not (self._graph.root_tx.one_graph or self._translator.error_on_graph_break or self.exporting)

    def real_function(self, function: Variable) -> Callable[..., Any]:
        """Return something that plain Python can call in place of a function which returns a constant."""
        if function.is_python_constant():
            return function.as_python_constant()  # type: ignore[no-any-return]
        return lambda *arguments: self.constant(self.call(function, *arguments))

    def globals_of(self, function: Variable) -> dict[str, Any]:
        return function.get_globals()  # type: ignore[no-any-return]

    def copy_without_closure(self, function: Variable) -> FunctionType | None:
        """Return a function like one that the trace has defined, but with an empty closure."""
        if not isinstance(function, variables.NestedUserFunctionVariable):
            return None
        code = function.get_code()
        copy = FunctionType(code, function.get_globals(), closure=tuple(CellType() for _ in code.co_freevars))
        annotate = getattr(function, "annotate", None)
        with contextlib.suppress(Exception):  # Such as a name that is not defined.
            if annotate:  # Dynamo keeps this from torch 2.16 on.
                copy.__annotations__ = self.real_function(annotate)(1)
            else:
                copy.__annotations__ = self.constant(self.call(getattr, function, "__annotations__"))
        return copy

    def when_finished(self, hook: Callable[[], object]) -> None:
        """Call `hook` once the last operation has been traced, or the trace is abandoned."""
        self._graph.add_cleanup_hook(hook)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Variable:
        """Trace a call of `function`, on variables or literals."""
        wrapped = [self._variable(argument) for argument in arguments]
        return self._variable(function).call_function(self._translator, wrapped, {})

    def _variable(self, value: Any) -> Variable:
        if type(value) is View:
            return value._variable
        if isinstance(value, VariableTracker):
            return value.realize()
        return VariableTracker.build(self._translator, value)

    def _source(self, holder: str, name: str) -> Any:
        return AttrSource(AttrSource(self._translator.import_source(__name__), holder), name)

    def reach(self, value: Any) -> Variable:
        """Return a variable for any object. Dynamo guards on what the trace reads from it."""
        if variables.ConstantVariable.is_literal(value):
            return self._variable(value)
        name = f"at_{id(value)}"
        setattr(_objects, name, value)
        return VariableTracker.build(self._translator, value, self._source("_objects", name))

    def flag(self, owner: Any, name: str) -> bool:
        """Read an attribute of one of our objects as the traced code sees it, and guard on it."""
        effects, key = self._graph.side_effects, (id(owner), name)
        if owner in effects and (assigned := self.assigned(effects[owner], name)) is not None:
            return bool(self.constant(assigned))
        if key not in self.memo:
            self.memo[key] = bool(self.constant(self.call(getattr, self.reach(owner), name)))
        return self.memo[key]  # type: ignore[no-any-return]

    def require(self, condition: Callable[[], bool]) -> None:
        """Have the compiled code run only while `condition()` is true, as it is now."""
        name = f"at_{id(condition)}"
        setattr(type(_conditions), name, property(lambda _: condition()))
        install_guard(self._source("_conditions", name).make_guard(GuardBuilder.EQUALS_MATCH))

    def may_have_changed(self, dicts: Iterable[Any]) -> bool:
        """Tell whether the traced code has written to a global, a cell, a class or one of these dicts.

        The real ones change only after the graph has run.
        """
        effects = self._graph.side_effects
        instances = (variables.TensorVariable, variables.UserDefinedObjectVariable)
        written = [each for each in effects.store_attr_mutations if each.source is not None]
        known = [effects[each] for each in dicts if id(each) in effects.id_to_variable]
        return any(not isinstance(each, instances) for each in written) or any(
            map(effects.is_modified, known)
        )

    def real(self, variable: Variable | View) -> Any:
        """Return the function or object that a variable stands for, as it was before the trace."""
        variable = self._variable(variable)
        return variable.fn if isinstance(variable, variables.UserFunctionVariable) else variable.value

    def is_input(self, variable: Variable | View) -> bool:
        """Tell whether the value comes from outside the traced code."""
        return self._variable(variable).source is not None

    def class_of(self, variable: Variable) -> Any:
        """Return the class of the value, or `object` if Dynamo does not know it."""
        try:
            return variable.python_type()
        except NotImplementedError:
            return object

    def is_instance(self, variable: Variable) -> bool:
        """Tell whether the value can have attributes that its class lacks."""
        is_module = issubclass(self.class_of(variable), torch.nn.Module)
        return is_module or isinstance(variable, variables.UserDefinedObjectVariable)

    def fake_so_far(self, variable: Variable) -> Any:
        """Return the fake of a tensor that the trace has looked at, or else `None`. This adds no guard."""
        if not variable.is_realized():  # The trace may know the same tensor under another name.
            effects, value = self._graph.side_effects, variable.peek_value()
            if value not in effects:
                return None
            variable = effects[value]
        variable = variable.realize()
        return (
            self._fake(variable.as_proxy().node) if isinstance(variable, variables.TensorVariable) else None
        )

    def inputs_with(self, fake: torch.Tensor) -> list[Variable]:
        """Return the inputs of the graph that have this fake tensor."""
        return [each for each in self._graph.input_source_to_var.values() if self.fake_so_far(each) is fake]

    def call_method(self, owner: Variable, name: str, *arguments: Any) -> None:
        """Trace a call of a method, for its side effect."""
        owner.call_method(self._translator, name, [*map(self._variable, arguments)], {})

    def unpack(self, variable: Variable) -> list[Variable]:
        """Return the items of an iterable, with no guard on their values."""
        sequence = variable if isinstance(variable, BaseListVariable) else self.call(list, variable)
        return list(sequence.items)

    def unpack_keywords(self, variable: Variable) -> dict[str, Variable]:
        """Return the entries of a dict of keyword arguments, with no guard on their values."""
        return {key.vt.as_python_constant(): value for key, value in variable.items.items()}

    def constant(self, variable: Variable) -> Any:
        """Return the actual value of a variable, and compile for that value alone."""
        variable = variable.realize()
        if isinstance(variable, SymNodeVariable):
            return variable.evaluate_expr()
        if variable.python_type() in (list, tuple):
            return variable.python_type()(map(self.constant, self.unpack(variable)))
        if issubclass(variable.python_type(), dict):
            return {
                self.constant(key): self.constant(self.call(operator.getitem, variable, key))
                for key in self.unpack(variable)
            }
        if isinstance(variable, variables.UserDefinedObjectVariable):
            if variable.source is not None and not is_constant_source(variable.source):
                self.call(id, variable)  # Guards on its identity.
            return variable.value
        if not variable.is_python_constant():
            self.break_graph("a declaration holds a value that is known only at run time")
        return variable.as_python_constant()

    def view(self, variable: Variable, *, guard_text: bool = False) -> Any:
        """Return something that reads like the variable: a fake tensor, a number, a literal or a `View`."""
        if not guard_text and _is_unread_text(variable):
            return variable.peek_value()
        variable = variable.realize()
        if isinstance(variable, SymNodeVariable):
            return variable.sym_num
        if isinstance(variable, variables.TensorVariable):
            fake = self._fake(variable.as_proxy().node)
            if not issubclass(variable.python_type(), torch.Tensor):  # Dynamo traces NumPy as torch.
                return View(self, variable, shape=fake.shape, dtype=fake.dtype)
            self.on_tensor(variable, fake)
            return fake
        if isinstance(variable, variables.ConstantVariable):
            return variable.value
        return View(self, variable)

    def _fake(self, node: torch.fx.Node) -> Any:
        fake = node.meta["example_value"]
        if node.op != "placeholder" or node.graph is self._graph.root_tracer.graph:
            return fake
        # In a subgraph, Dynamo reuses an output's fake for its gradient. They must not share a tag.
        return vars(fake).setdefault(f"_neuraltypes_as_{id(node)}", fake.detach())

    def is_value(self, variable: Variable, value: Any) -> bool:
        """Tell whether the variable stands for `value`, as an argument left at its default does."""
        if _is_unread_text(variable):
            return variable.peek_value() is value
        variable = variable.realize()
        if isinstance(variable, variables.UserDefinedObjectVariable):
            return variable.value is value
        if not variable.is_python_constant():
            return False
        constant = variable.as_python_constant()
        return type(constant) is type(value) and bool(constant == value)

    def attribute(self, variable: Variable, name: str) -> Any:
        """Return an attribute of the real tensor behind an input, or `None` if Dynamo cannot guard on it."""
        if variable.source is None or not _is_plain(variable):
            return None
        found = self.call(getattr, variable, name)
        return None if isinstance(found, variables.GetAttrVariable) else self.constant(found)

    def assign(self, variable: Variable, name: str, value: Variable) -> None:
        """Note that the traced code sets this attribute. The compiled code does so after its graph."""
        self._graph.side_effects.store_attr(variable, name, value)

    def assigned(self, variable: Variable, name: str) -> Variable | None:
        """Return what the traced code has set this attribute to, if anything."""
        effects = self._graph.side_effects
        return (
            effects.load_attr(variable, name)
            if effects.has_pending_mutation_of_attr(variable, name)
            else None
        )

    def assign_afterwards(self, variable: Variable, name: str, literal: str) -> None:
        """Have the compiled code set an attribute on this tensor, if it outlives the graph.

        An exported graph and the body of a higher-order operator, such as a checkpoint, cannot do that.
        """
        effects = self._graph.side_effects
        at_top = self._graph.is_root_tracer() and not self.exporting
        if at_top and _is_plain(variable) and effects.is_attribute_mutation(variable):
            self.assign(variable, name, self._variable(literal))


class View:
    """A read-only stand-in for a container or an object. It looks only at the parts that are asked for."""

    def __init__(self, tracer: Tracer, variable: Variable, **attributes: Any) -> None:
        vars(self).update(attributes, _tracer=tracer, _variable=variable)

    def _apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._tracer.view(self._tracer.call(function, self, *arguments))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` answer for the traced value."""
        return self._tracer.class_of(self._variable)

    def __getattr__(self, name: str) -> Any:
        is_instance = self._tracer.is_instance(self._variable)
        if hasattr(self.__class__, name) or (is_instance and self._apply(hasattr, name)):
            return self._apply(getattr, name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return int(self._apply(len))

    def __iter__(self) -> Iterator[Any]:
        return map(self._tracer.view, self._tracer.unpack(self._variable))

    def __contains__(self, key: Any) -> bool:
        return bool(self._apply(operator.contains, key))

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, key)

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__}>"
