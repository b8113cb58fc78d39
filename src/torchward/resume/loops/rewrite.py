"""Rewriting a module's loops so that their iterations can be counted and skipped.

`for x in items` becomes `for x in SITE(items)`, and `while test` becomes `for () in SITE(()): if not test: break`.
A trace function could not do this: setting `f_lineno` to a `for` header restarts its iterator (Python 3.10 to 3.13).
Loops that cannot contain a backward pass are left as they are, and so are all line numbers.
"""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

START_HOOK = "__torchward_start__"
END_HOOK = "__torchward_end__"
MANAGER_PREFIX = "_torchward_with_"

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_COMPILER = re.compile(r"jit|script|compile|vectorize|kernel|cfunc|stencil")
_TRAINING_CALL = re.compile(r"backward|grad|step|train|update|fit|learn|optimi|epoch", re.IGNORECASE)
_TRAINING_RUN = re.compile(r"train|fit|learn|epoch", re.IGNORECASE)
_STATELESS_MANAGER = re.compile(r"open|tqdm|grad|autocast|inference|accumulate|sync|profile|record_function|sdpa?_")
_NEVER_TRAINS = re.compile(r"forward|__(?!init__|call__)\w+__")
_HARMLESS_FUNCTIONS = frozenset(dir(builtins)) - {"exec", "eval", "map"}
_HARMLESS_METHODS = frozenset(name for kind in (list, dict, set, str, int) for name in dir(kind)) - {"update"}
_HARMLESS_MODULES = frozenset({"math", "random", "re", "os", "np", "numpy", "json", "time", "heapq", "bisect"})


@dataclass(frozen=True)
class LoopSource:
    """One rewritten loop.

    Attributes:
        hook: The name of the global that the loop calls.
        key: Identifies the loop within its file, even after the lines have moved.
        variable: The name of the first loop variable, or None for a `while` loop.
        probably_trains: Whether it calls something with a name such as `backward` or `train`.
    """

    hook: str
    key: str
    line: int
    variable: str | None
    probably_trains: bool


@dataclass
class RewrittenModule:
    """What is known of a module's code.

    Attributes:
        statement_lines: For each continuation line, the first line of its statement.
        combining_lines: The statements that combine a call's result with a value that they read before the call.
    """

    loops: list[LoopSource] = field(default_factory=list)
    statement_lines: dict[int, int] = field(default_factory=dict)
    combining_lines: set[int] = field(default_factory=set)


def rewrite(tree: ast.Module, only: re.Pattern[str] | None = None) -> RewrittenModule:
    """Change `tree` in place. The module then calls `START_HOOK` before its first statement, and `END_HOOK` last.

    `only` matches the keys of the loops that train, where those are known.
    """
    rewriter = _LoopRewriter(tree, only)
    rewriter.visit_block(tree.body, scope="", may_train=True)
    start = int(ast.get_docstring(tree) is not None)
    while start < len(tree.body) and getattr(tree.body[start], "module", None) == "__future__":
        start += 1
    tree.body.insert(start, ast.Expr(_call(START_HOOK)))
    tree.body.append(ast.Expr(_call(END_HOOK)))
    ast.fix_missing_locations(tree)
    return rewriter.result


class _LoopRewriter:
    def __init__(self, tree: ast.Module, only: re.Pattern[str] | None) -> None:
        self._only = only
        self.result = RewrittenModule()
        self._key_counts: Counter[str] = Counter()
        self._functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self._calls: dict[str, set[str]] = {}
        self._defined: Counter[str] = Counter()
        self._compiled: set[str] = set()  # numba reads a function's bytecode, and would not know the hook.
        for node in ast.walk(tree):
            if isinstance(node, _Function | ast.alias):
                self._defined[getattr(node, "asname", None) or node.name] += 1
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._defined[node.id] += 1
            elif isinstance(node, ast.arg):
                self._defined[node.arg] += 1
            elif isinstance(node, ast.Call) and node.args and _COMPILER.search(_called_name(node)):
                self._compiled.add(getattr(node.args[0], "id", ""))

    def visit_block(self, block: list[ast.stmt], scope: str, may_train: bool) -> None:
        for index, node in enumerate(block):
            inner_scope, inner_may_train = scope, may_train
            if isinstance(node, _Function | ast.ClassDef):
                inner_scope, inner_may_train = f"{scope}{node.name}.", self._may_train(node)
            elif may_train and isinstance(node, ast.For | ast.While) and (calls := self._calls_in(node)):
                block[index] = node = self._rewrite_loop(node, scope, calls)
            elif may_train and isinstance(node, ast.With) and not self._only:
                block[index] = self._name_managers(node, scope)
            blocks = list(_blocks(node))
            last_line = blocks[0][0].lineno - 1 if blocks else node.end_lineno or 0
            self.result.statement_lines.update(dict.fromkeys(range(node.lineno + 1, last_line + 1), node.lineno))
            if not blocks and _combines_with_call(node):
                self.result.combining_lines.add(node.lineno)
            for inner in blocks:
                self.visit_block(inner, inner_scope, inner_may_train)

    def _may_train(self, node: _Function | ast.ClassDef) -> bool:
        return (
            isinstance(node, ast.FunctionDef)
            and not _NEVER_TRAINS.fullmatch(node.name)
            and node.name not in self._compiled
            and not any(_COMPILER.search(_called_name(each)) for each in node.decorator_list)
            and not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _own_nodes(node))
        )

    def _calls_in(self, node: ast.AST) -> set[str]:
        """Return the names of the calls that might lead to a backward pass, looking into this module's functions."""
        found: set[str] = set()
        header = set(ast.walk(node.iter)) if isinstance(node, ast.For) else ()
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call) and each not in header):
            name, root = _called_name(call), call.func
            while isinstance(root, ast.Attribute):
                root = root.value
            if not isinstance(call.func, ast.Name):
                if getattr(root, "id", "") not in _HARMLESS_MODULES and name not in _HARMLESS_METHODS:
                    found.add(name)
            elif name in self._functions and self._defined[name] == 1 and not self._functions[name].decorator_list:
                if name not in self._calls:
                    self._calls[name] = {name}  # For a function that calls itself.
                    self._calls[name] = self._calls_in(self._functions[name])
                found |= self._calls[name] and self._calls[name] | {name}
            elif name not in _HARMLESS_FUNCTIONS or self._defined[name]:
                found.add(name)
        return found

    def _name_managers(self, block: ast.With, scope: str) -> ast.stmt:
        """Keep a context manager around training in a variable, since a snapshot cannot see Python's stack."""
        items = [each for each in block.items if _may_have_state(each.context_expr)]
        nodes = list(ast.walk(block)) if items else []
        training = _TRAINING_CALL if any(isinstance(each, ast.For | ast.While) for each in nodes) else _TRAINING_RUN
        lists_variables = any(getattr(each, "id", "") in ("locals", "globals", "vars") for each in nodes)
        if not items or lists_variables or not any(map(training.search, self._calls_in(block))):
            return block
        names = []
        for item in items:
            self._key_counts[scope] += 1
            names.append(f"{MANAGER_PREFIX}{self._key_counts[scope]}")
            named = ast.NamedExpr(ast.Name(names[-1], ast.Store()), item.context_expr)
            item.context_expr = ast.copy_location(named, item.context_expr)
        assign = ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Constant(None))  # It may be unbound.
        delete = ast.Delete([ast.Name(name, ast.Del()) for name in names])
        return ast.copy_location(ast.Try([block], [], [], [assign, delete]), block)

    def _rewrite_loop(self, loop: ast.For | ast.While, scope: str, calls: set[str]) -> ast.stmt:
        hook = f"__torchward_loop_{len(self.result.loops)}__"
        names = [each.id for each in ast.walk(getattr(loop, "target", ast.Pass())) if isinstance(each, ast.Name)]
        key = scope + (f"for {', '.join(names)}" if isinstance(loop, ast.For) else "while")
        if self._only and not self._only.fullmatch(key):
            return loop
        if isinstance(loop, ast.For):
            variable = names[0] if names else ""
            loop.iter = ast.copy_location(_call(hook, loop.iter), loop.iter)
        elif any(isinstance(node, ast.Break | ast.Continue) for each in loop.orelse for node in ast.walk(each)):
            return loop  # Inside the new loop, these would leave the wrong one.
        else:
            variable = None
            leave = ast.copy_location(ast.Break(), loop.test)
            test = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), loop.test), [*loop.orelse, leave], []), loop.test)
            target, items = ast.Tuple([], ast.Store()), _call(hook, ast.Constant(None))
            loop = ast.copy_location(ast.For(target, items, [test, *loop.body], [], None), loop)
        self._key_counts[key] += 1
        probably_trains = bool(self._only) or any(map(_TRAINING_CALL.search, calls))
        self.result.loops.append(
            LoopSource(hook, f"{key} #{self._key_counts[key]}", loop.lineno, variable, probably_trains)
        )
        return loop


def _may_have_state(manager: ast.expr) -> bool:
    """torch's usual blocks are left as they are, for `torch.compile` to trace."""
    return isinstance(manager, ast.Call) and not _STATELESS_MANAGER.search(_called_name(manager))


def _combines_with_call(node: ast.AST) -> bool:
    parts: list[Any] = getattr(node, "elts", None) or getattr(node, "values", None) or []
    if isinstance(node, ast.BinOp | ast.AugAssign):
        parts = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
    elif isinstance(node, ast.Call):
        if _called_name(node) not in _HARMLESS_FUNCTIONS | _HARMLESS_METHODS:
            return False  # This is the call that trains, and its arguments become variables.
        parts = node.args
    calls = [index for index, part in enumerate(parts) if any(isinstance(each, ast.Call) for each in ast.walk(part))]
    if calls and not all(isinstance(part, ast.Constant) for part in parts[: calls[-1]]):
        return True
    return any(map(_combines_with_call, ast.iter_child_nodes(node)))


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _called_name(node: ast.expr) -> str:
    while isinstance(node, ast.Call):
        node = node.func
    return str(getattr(node, "attr", None) or getattr(node, "id", "call"))


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for _, value in ast.iter_fields(node):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield value
        elif isinstance(value, list) and value and isinstance(value[0], ast.ExceptHandler | ast.match_case):
            yield from (each.body for each in value)


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but without the functions that are defined inside."""
    waiting = list(ast.iter_child_nodes(function))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, _Function | ast.Lambda):
            waiting.extend(ast.iter_child_nodes(node))
