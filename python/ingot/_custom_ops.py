"""Operators that users define with ONNX's standard ones."""

import atexit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ingot import _native

type AddNode = Callable[[str, list[str], dict[str, Any], int], list[str]]


class GraphBuilder:
    """`g.Relu(x)` adds a node of ONNX's opset 21 and gives its output.

    Keywords are attributes, and `outputs=n` gives a list of n. A number or an array becomes a
    constant, in which Python's floats are float32. None leaves an optional input out.
    """

    def __init__(self, add_node: AddNode) -> None:
        self._add_node = add_node

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return partial(self._node, op_type)

    def _node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = self._add_node(op_type, [self._value(x) for x in inputs], attributes, outputs)
        return names[0] if outputs == 1 else names

    def _value(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        if array.dtype == np.float64 and not hasattr(operand, "dtype"):
            array = array.astype(np.float32)
        return self._add_node("Constant", [], {"value": array}, 1)[0]


def register_op[F: Callable[..., Any]](domain: str, op_type: str) -> Callable[[F], F]:
    """Decorate `f(g, *inputs, **attributes)`, which gives a node's output, or a list of them.

    The operator then fuses like any other, on both devices, in all later builds.
    """

    def register(function: F) -> F:
        def define(add_node: AddNode, inputs: list[str], attributes: dict[str, Any]) -> list[str]:
            outputs = function(GraphBuilder(add_node), *(x or None for x in inputs), **attributes)
            return [outputs] if isinstance(outputs, str) else list(outputs)

        _native.register_op(domain, op_type, define)
        atexit.register(_native.register_op, domain, op_type, None)
        return function

    return register
