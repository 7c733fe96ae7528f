"""Traced functions as machine code that the compiled loops call by address.

The loops that walk trees and cells are compiled once. What depends on a job's options is a
small routine, so a new combination of options compiles in a fraction of a second.
"""

from collections.abc import Callable
from typing import Any, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from dasknw.simd.compiler import inlined, variant
from dasknw.simd.lanes import DOUBLE, INTEGER, Index, Lanes, Memory, builder

_SIGNATURE = numba.float64(*[numba.int64] * 5)
_held: list[object] = []


def routine(trace: Callable[..., Lanes | None], *key: Any, keep: bool = True) -> int:
    """Return the address of `trace(*key, ...)`, compiled.

    After the key it takes up to five arguments, each annotated `Memory` or `Index`. The routine
    returns the first lane of what it returns.
    """

    def build(function: Any, store: Any) -> int:
        function.__globals__["_body"] = _traced(trace, key)
        code: Any = CFunc(function, (_SIGNATURE.args, _SIGNATURE.return_type), {}, {})
        code._cache = store
        code.compile()
        _held.append(code)
        return int(code.address or 0)

    return variant(_entry, (trace.__module__, trace.__name__, *key), build, keep)


def _entry(a: int, b: int, c: int, d: int, e: int) -> float:
    return _body(a, b, c, d, e)  # type: ignore[name-defined]  # noqa: F821 (bound for each routine)


def _form(trace: Callable[..., Any]) -> list[type]:
    hints = get_type_hints(trace)
    return [kind for name, kind in hints.items() if name != "return" and kind in (Memory, Index)]


def _traced(trace: Callable[..., Lanes | None], key: tuple) -> Any:
    def emit(
        context: Any, emitter: ir.IRBuilder, signature: Any, values: list[ir.Value]
    ) -> ir.Value:
        outer = builder.set(emitter)  # a routine may be compiled while another is traced
        arguments = [
            Index(value) if kind is Index else Memory(emitter.inttoptr(value, DOUBLE.as_pointer()))
            for kind, value in zip(_form(trace), values, strict=False)
        ]
        try:
            result = trace(*key, *arguments)
        finally:
            builder.reset(outer)
        return DOUBLE(0) if result is None else emitter.extract_element(result.value, INTEGER(0))

    return intrinsic(lambda typing, a, b, c, d, e: (_SIGNATURE, emit))


def caller(like: Callable[..., Any]) -> Any:
    """Return `call(address, *arguments)`, by which compiled code runs routines of this one's form.

    A call compiles only if it passes `at(...)` for each `Memory` and an integer for each `Index`.
    """
    form = _form(like)

    def emit(context: Any, emitter: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        pointer = emitter.inttoptr(values[0], ir.FunctionType(DOUBLE, [INTEGER] * 5).as_pointer())
        arguments = cgutils.unpack_tuple(emitter, values[1])
        return emitter.call(pointer, arguments + [INTEGER(0)] * (5 - len(arguments)))

    def typed(typing: Any, address: Any, *arguments: Any) -> Any:
        kinds = {numba.uint64: Memory, numba.int64: Index}
        if [kinds.get(numba.types.unliteral(each)) for each in arguments] != form:
            raise TypeError(f"{like.__name__} takes {form}, not {arguments}")
        return numba.float64(numba.int64, numba.types.StarArgTuple(arguments)), emit

    return intrinsic(typed)


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, emitter: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
        outer = builder.set(emitter)
        Memory(emitter.inttoptr(values[0], DOUBLE.as_pointer())).prefetch()
        builder.reset(outer)

    return numba.void(numba.uint64), emit


prefetch: Any = intrinsic(_prefetch)  # prefetch(address) starts to load that cache line


@inlined
def at(array: np.ndarray, row: int = 0) -> np.uint64:
    """Return the address of one row of an array."""
    return np.uint64(np.int64(array.ctypes.data) + row * array.strides[0])
