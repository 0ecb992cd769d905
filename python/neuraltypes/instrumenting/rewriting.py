"""Adds the checks to a module's syntax tree. Nothing moves, so every line keeps its number."""

import ast
from types import CodeType
from typing import Any, NamedTuple

_VERSION = 1
"""Part of the name of cached bytecode. Raise it when the code that is added here changes."""
_RUNTIME = "neuraltypes.instrumenting.instrumented"
_NAME = "__neuraltypes__"
"""The name under which rewritten code imports that module. It is neither mangled nor exported by `*`."""
_NO_ARRAYS = {"bool", "bytes", "complex", "float", "int", "str"}

type _Function = ast.FunctionDef | ast.AsyncFunctionDef


class Options(NamedTuple):
    plain: bool = False
    variables: bool = False

    @property
    def cache_tag(self) -> str:
        return f"neuraltypes-{_VERSION}{'p' * self.plain}{'v' * self.variables}"


def compile_checked(source: str | bytes, path: str, options: Options) -> CodeType:
    """Return the code of a module, with its definitions checked."""
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    return compile(Rewriter(options).visit(tree), path, "exec", dont_inherit=True)


class Rewriter:
    """Changes a module's tree in place. IPython takes it as an AST transformer."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._changes = 0

    def visit(self, module: Any) -> Any:
        self._changes = 0
        self._block(module, in_function=False)
        if self._changes:
            at, first = next((at, node) for at, node in enumerate(module.body) if not _must_be_first(node))
            module.body.insert(at, _placed(ast.Import([ast.alias(_RUNTIME, _NAME)]), first))
        return module

    def _block(self, parent: ast.AST, *, in_function: bool) -> bool:
        """Rewrite the statements below `parent`, and tell whether any variable of theirs is now checked."""
        has_variables = False
        for part in ("body", "orelse", "finalbody", "handlers", "cases"):
            for node in getattr(parent, part, ()):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    self._definition(node, nested=in_function)
                elif isinstance(node, ast.AnnAssign):
                    has_variables |= in_function and self._variable(node)
                else:
                    has_variables |= self._block(node, in_function=in_function)
        return has_variables

    def _definition(self, node: _Function | ast.ClassDef, *, nested: bool) -> None:
        written = [name for each in node.decorator_list if (name := _dotted_name(each))]
        if any(ast.unparse(name).rpartition(".")[2] == "no_type_check" for name in written):
            return
        # What a decorator is can be known only at run time: many packages have a `typecheck` of their own.
        arguments = [ast.Constant(self.options.plain), *(_copy(name) for name in written)]
        if isinstance(node, ast.ClassDef):
            self._block(node, in_function=False)
            # Outermost, as it is other decorators that make a record. It stays on the first line.
            first = node.decorator_list[0] if node.decorator_list else node
            node.decorator_list.insert(0, self._call("record", arguments, first))
        elif self._block(node, in_function=True) or not nested or _has_annotations(node):
            # Innermost, as other decorators may change what the function takes and returns.
            node.decorator_list.append(self._call("function", arguments, node))

    def _variable(self, node: ast.AnnAssign) -> bool:
        if not (self.options.variables and node.value and isinstance(node.target, ast.Name)):
            return False
        if not self.options.plain and getattr(node.annotation, "id", None) in _NO_ARRAYS:
            return False
        # Python never evaluates such an annotation, so it may well fail: it is passed in a lambda.
        annotation = ast.Lambda(ast.arguments(), _copy(node.annotation))
        arguments = [annotation, ast.Constant(node.target.id), ast.Constant(self.options.plain)]
        call = self._call("variable", arguments, node)
        call.args.insert(0, node.value)
        node.value = call
        return True

    def _call(self, name: str, arguments: list[Any], place: Any) -> ast.Call:
        self._changes += 1
        return _placed(ast.Call(ast.Attribute(ast.Name(_NAME), name), arguments), place)


def _placed[Node: ast.AST](node: Node, place: Any) -> Node:
    """Put a new node, and all below it, on the first line of `place`."""
    for part in ast.walk(node):
        vars(part).update(lineno=place.lineno, end_lineno=place.lineno, col_offset=-1, end_col_offset=-1)
    return node


def _copy(expression: ast.expr) -> ast.expr:
    return ast.parse(ast.unparse(expression), mode="eval").body


def _dotted_name(decorator: ast.expr) -> ast.expr | None:
    """Return the `a.b` of `@a.b` or `@a.b(...)`. Evaluating that once more has no effect."""
    name = root = decorator.func if isinstance(decorator, ast.Call) else decorator
    while isinstance(root, ast.Attribute):
        root = root.value
    return name if isinstance(root, ast.Name) else None


def _has_annotations(function: _Function) -> bool:
    takes = function.args
    parameters = [*takes.posonlyargs, *takes.args, takes.vararg, *takes.kwonlyargs, takes.kwarg]
    return bool(function.returns) or any(parameter and parameter.annotation for parameter in parameters)


def _must_be_first(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(value=ast.Constant(value=str())) | ast.ImportFrom(module="__future__"):
            return True
    return False
