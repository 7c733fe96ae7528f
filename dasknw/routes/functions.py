"""A user's kernel or metric on vector lanes, by the quickest means that can run it.

Plain arithmetic is traced like our own kernels. Code with branches is compiled by Numba and
called for each pair. Anything else is called in the interpreter: slowly, but correctly.
"""

import ctypes
import math
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from dasknw.model.kernels import LOG2_E, UserFunction
from dasknw.routes.lanes import DOUBLE, INTEGER, LANES, Lanes, Memory, builder, constant, loop
from dasknw.routes.powers import exp2

failure = threading.local()  # `.error` is what an interpreted function last raised in this thread


class _Number(Lanes):
    """Lanes with the methods that NumPy's functions look for on an object."""

    def exp(self) -> "_Number":
        scaled = self * LOG2_E
        return _Number((scaled == scaled).select(exp2(scaled.min(1024)), math.nan).value)

    def conjugate(self) -> "_Number":
        return self

    def __abs__(self) -> "_Number":
        return _Number(super().__abs__().value)

    def sqrt(self) -> "_Number":
        return _Number(super().sqrt().value)

    def __pow__(self, power: Any) -> "_Number":
        return _Number(super().__pow__(power).value)


def kernel(user: UserFunction, u: Lanes) -> Lanes:
    traced = _traced(user.function, _Number(u.value))
    return _called(user, [u], [u], scalar=True) if traced is None else traced


def metric(user: UserFunction, query: list[Lanes], row: list[Lanes]) -> Lanes:
    points = (np.array([_Number(x.value) for x in point], object) for point in (query, row))
    traced = _traced(user.function, *points)
    return _called(user, query, row, scalar=False) if traced is None else traced


def _traced(function: Callable[..., Any], *arguments: Any) -> Lanes | None:
    try:
        result = getattr(function, "py_func", function)(*arguments)
    except Exception:
        return None
    return Lanes(result.value) if isinstance(result, Lanes) else None


def _called(user: UserFunction, first: list[Lanes], second: list[Lanes], scalar: bool) -> Lanes:
    size, emit = len(first), builder.get()
    by_column, point, found = (Memory.scratch(n) for n in (2 * size * LANES, 2 * size, LANES))
    for column, lanes in enumerate(first + second):
        by_column[column] = lanes
    signature = ir.FunctionType(DOUBLE, [DOUBLE.as_pointer()])
    address = ctypes.cast(_callback(user, size, scalar).ctypes, ctypes.c_void_p).value
    with loop(0, LANES) as lane:
        for column in range(2 * size):
            point.store(column, by_column.load(lane + column * LANES, 1))
        value = emit.call(emit.inttoptr(INTEGER(address), signature.as_pointer()), [point.pointer])
        found.store(lane, Lanes(emit.insert_element(constant(0, 1).value, value, INTEGER(0))))
    return found[0]


@cache
def _callback(user: UserFunction, size: int, scalar: bool) -> Any:
    """Return an object whose `ctypes` calls the function on the floats at an address."""
    interpreted = _Interpreted(user.function, size, scalar)
    try:
        with warnings.catch_warnings(action="ignore"):
            plain = getattr(user.function, "py_func", user.function)
            return _compiled(plain, size, scalar, interpreted.ctypes)
    except Exception:
        return interpreted


def _compiled(plain: Callable[..., Any], size: int, scalar: bool, interpreted: Any) -> Any:
    function = numba.njit(plain, boundscheck=True)
    on_points = numba.njit(
        (lambda both: function(both[0]))
        if scalar
        else (lambda both: function(both[:size], both[size:]))
    )

    @numba.cfunc(numba.float64(numba.types.CPointer(numba.float64)))
    def call(pointer: Any) -> float:
        try:
            return on_points(numba.carray(pointer, 2 * size))
        except Exception:
            return interpreted(pointer)  # only the interpreter can say what went wrong

    return call


class _Interpreted:
    def __init__(self, function: Callable[..., Any], size: int, scalar: bool) -> None:
        @ctypes.CFUNCTYPE(ctypes.c_double, ctypes.POINTER(ctypes.c_double))
        def call(pointer: Any) -> float:
            try:
                if scalar:
                    return float(function(pointer[0]))
                return float(function(np.array(pointer[:size]), np.array(pointer[size : 2 * size])))
            except Exception as error:
                failure.error = error
                return math.nan

        self.ctypes = call
