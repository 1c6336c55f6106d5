"""A tool for `rollout.tools`. The model sees its name, its type hints and its docstring."""

import ast
import operator
from fractions import Fraction

_BINARY = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression exactly.

    Args:
        expression: Numbers, brackets and + - * /, such as (12 + 3.5) * 4.
    """
    value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _evaluate(node: ast.expr) -> Fraction:
    """Walk the syntax tree, as `eval` would run any code. The model is shown what this raises."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _BINARY:
            return _BINARY[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError(f"use only numbers, brackets and + - * /, not {ast.unparse(node)}")
