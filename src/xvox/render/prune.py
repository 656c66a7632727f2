"""Remove the branches of a shader that its override constants rule out.

Mesa inlines every call before it looks at constants, so the unused features of the ray caster would
cost each pipeline most of a second and some 250 MiB. The pruned shader computes the same.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping

_IF = re.compile(r"\bif\b([^{]*)(?=\{)")
_ELSE = re.compile(r"\s*else\b([^{]*)(?=\{)")
_WHOLE_CONSTANT = re.compile(r"^const (\w+) = (\d+)u?;", re.MULTILINE)
_COMPARISONS: dict[type, Callable[[float, float], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
}


def prune_branches(code: str, overrides: Mapping[str, float]) -> str:
    """Return WGSL without comments, and without the branches that can never be taken."""
    code = re.sub(r"//.*", "", code)
    known = {name: int(value) for name, value in _WHOLE_CONSTANT.findall(code)} | dict(overrides)
    position = 0
    while branch := _IF.search(code, position):
        start, body = branch.span()
        end = _find_block_end(code, body)
        otherwise = _ELSE.match(code, end)
        is_taken = _evaluate(_parse(branch[1]), known)
        if is_taken is None or (is_taken and not otherwise):
            position = body
        elif is_taken:
            code = code[:start] + code[body:end] + code[_find_chain_end(code, end) :]
        elif otherwise:
            code = code[:start] + code[otherwise.start(1) :]
        else:
            code = code[:start] + "{}" + code[end:]  # an `else` may come before it
    return code


def _find_block_end(code: str, start: int) -> int:
    end = code.index("}", start) + 1
    while code.count("{", start, end) > code.count("}", start, end):
        end = code.index("}", end) + 1
    return end


def _find_chain_end(code: str, end: int) -> int:
    while otherwise := _ELSE.match(code, end):
        end = _find_block_end(code, otherwise.end())
    return end


def _parse(condition: str) -> ast.expr | None:
    """Read a condition as Python. `!` becomes unary `+`, which binds alike and is not in WGSL."""
    text = re.sub(r"!(?!=)", "+", condition).replace("&&", " and ").replace("||", " or ")
    text = re.sub(r"\b(\d+)u\b", r"\1", text)
    try:
        return ast.parse(f"({text})", mode="eval").body
    except SyntaxError:
        return None


def _evaluate(node: ast.expr | None, known: Mapping[str, float]) -> float | None:
    """Return an expression's value, or None if the constants do not decide it."""
    match node:
        case ast.Name(name):
            return known.get(name)
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.UAdd(), operand):
            return None if (value := _evaluate(operand, known)) is None else not value
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            first, second = _evaluate(left, known), _evaluate(right, known)
            if first is not None and second is not None:
                return _COMPARISONS[type(comparison)](first, second)
        case ast.BoolOp(kind, operands):
            values = [_evaluate(operand, known) for operand in operands]
            decisive = isinstance(kind, ast.Or)
            if decisive in values:
                return decisive
            return None if None in values else not decisive
    return None
