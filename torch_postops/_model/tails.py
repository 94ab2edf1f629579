"""Cuts a `forward` after its loop over the blocks, so that the rest can be compiled by itself.

Dynamo cannot break a graph inside a loop. Where one function runs the blocks and then computes the
loss, as nanoGPT's does, it would have to trace every block to reach the loss. So the function is
compiled again from its source, by Python, in this form:

    def forward(self, tokens, targets, *, _run_tail_):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        def _tail_(x):
            x = self.norm(x)
            return F.cross_entropy(self.head(x), targets)
        return _run_tail_(_tail_, x)
"""

import ast
import inspect
import linecache
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType

from torch_postops._model.structure import CROSS_ENTROPY

RUN_TAIL = "_run_tail_"
TAIL = "_tail_"

# These act on the frame that they are called from.
_READS_ITS_FRAME = {"super", "locals", "vars", "eval", "exec", "dir"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOOPS = (ast.For, ast.While)


def cut_after_loop(function: object, names_of_blocks: Collection[str]) -> FunctionType | None:
    """None unless it has a loop that reads one of these attributes, and its source is at hand."""
    if not isinstance(function, FunctionType) or function.__code__.co_flags & _SUSPENDS:
        return None
    code = function.__code__
    if set(code.co_names).isdisjoint(names_of_blocks):
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    definition = next((node for node in ast.walk(tree) if _defines(node, code)), None)
    if not isinstance(definition, ast.FunctionDef) or not _cut_at(definition, names_of_blocks):
        return None
    if _compile(tree, code) != code:  # The file has changed since it was imported.
        return None
    if not _move_tail(definition, _cut_at(definition, names_of_blocks), code):
        return None
    try:
        cut = _compile(ast.fix_missing_locations(tree), code)
    except SyntaxError:  # Not every variable can be `nonlocal`: an annotated one, for example.
        return None
    assert cut is not None
    result = FunctionType(
        cut, function.__globals__, None, function.__defaults__, function.__closure__
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    first = node.decorator_list[0] if node.decorator_list else node
    return first.lineno == code.co_firstlineno


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    """Compiled within its whole file, a function gets the same scopes and private names."""
    waiting = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in waiting:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _cut_at(definition: ast.FunctionDef, names_of_blocks: Collection[str]) -> int:
    """The place of the tail's first statement, or 0."""
    body = definition.body
    losses = (place for place, x in enumerate(body) if CROSS_ENTROPY.search(ast.unparse(x)))
    for place, statement in reversed(list(enumerate(body[: max(losses, default=-1)]))):
        loops = [node for node in ast.walk(statement) if isinstance(node, _LOOPS)]
        if any(isinstance(x, ast.Attribute) and x.attr in names_of_blocks for x in _walk(loops)):
            return place + 1
    return 0


def _move_tail(definition: ast.FunctionDef, place: int, code: CodeType) -> bool:
    """Returns whether it could."""
    first, rest = definition.body[:place], definition.body[place:]
    if _READS_ITS_FRAME & _names(rest) or (_READS_ITS_FRAME - {"super"}) & _names(first):
        return False
    if any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(definition)):
        return False
    arguments = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
    before = arguments | _names(first) | _bound(first)
    shared = _bound(rest) & before
    # Dynamo would have to store a shared variable, which makes it an output of the graph.
    assignments = [s.targets for s in first if isinstance(s, ast.Assign)]
    assignments += [[s.target] for s in first if isinstance(s, ast.AnnAssign) and s.value]
    is_set = arguments.union(*(_names(targets, ast.Store) for targets in assignments))
    passed = (shared & is_set) - _names(first, ast.Del) - set(code.co_cellvars)
    if not shared - passed <= arguments | _bound(first):
        return False
    listed = ", ".join(sorted(passed))
    tail, call = ast.parse(
        f"def {TAIL}({listed}): {''.join(f'nonlocal {name};' for name in shared - passed)} pass\n"
        f"return {RUN_TAIL}({TAIL}, {listed})"
    ).body
    assert isinstance(tail, ast.FunctionDef)
    for node in _walk([tail, call]):
        ast.copy_location(node, rest[0])
    tail.body += rest
    definition.body = [*first, tail, call]
    definition.args.kwonlyargs.append(ast.arg(RUN_TAIL))
    definition.args.kw_defaults.append(None)
    return True


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _names(
    nodes: Iterable[ast.AST], context: type[ast.expr_context] = ast.expr_context
) -> set[str]:
    return {x.id for x in _walk(nodes) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _bound(statements: list[ast.stmt]) -> set[str]:
    """The variables that would be local to a function of these statements."""
    template = ast.parse("def function(): pass")
    function = template.body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = statements
    compiled = compile(template, "", "exec", dont_inherit=True)
    code = next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))
    return {*code.co_varnames, *code.co_cellvars}
