"""A user's kernel or metric on vector lanes, by the quickest means that gives its own values.

Plain arithmetic is traced like our own kernels. Code with branches is compiled by Numba and
called for each pair. Either must first match the function on probes. Anything else is called in
the interpreter: slowly, but correctly.
"""

import ctypes
import math
import threading
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numba
import numpy as np
from llvmlite import ir
from numba.extending import is_jitted

from dasknw.errors import InputError
from dasknw.model import probes
from dasknw.model.kernels import UserFunction
from dasknw.progress.meters import check_stopped
from dasknw.simd.lanes import DOUBLE, INTEGER, LANES, Lanes, Memory, builder, constant, loop
from dasknw.simd.routines import routine
from dasknw.simd.tracing import Formula, mentions, trace

failure = threading.local()  # `.error` is what an interpreted function raised in this thread

# Numba's `math` raises nothing for `except` to catch, and its integers overflow.
_MISREAD_BY_NUMBA = {"PUSH_EXC_INFO", "int", "round", "floor", "ceil", "trunc"}
# At its address a callback finds the arguments, a place for its value, and a copy of the
# arguments, which a compiled function may change before it fails.
_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double))


def kernel(user: UserFunction, u: Lanes) -> Lanes:
    return _form(user, 0).formula([u])


def metric(user: UserFunction, query: list[Lanes], row: list[Lanes]) -> Lanes:
    return _form(user, len(query)).formula(query + row)


def cost(user: UserFunction, size: int) -> float:
    """Return the nanoseconds for a pair, for a kernel (`size` 0) or a metric on so many axes."""
    return _form(user, size).cost


def raise_failure() -> NoReturn:
    """Explain why this thread's last loop found a weight or a distance that it cannot use."""
    error = vars(failure).pop("error", None)
    if error and not isinstance(error, Exception):
        raise error
    problem = f"raised {error!r}" if error else "failed, or gave NaN, inf or a negative number"
    raise InputError(
        f"Your kernel or metric function {problem}. It must return one number, 0 or more. "
        "A kernel must not be inf, even at distance 0: write 1 / (u + 1e-9) for 1 / u."
    ) from error


class _Form(NamedTuple):
    formula: Formula
    cost: float


@cache
def _form(user: UserFunction, size: int) -> _Form:
    if isinstance(user, probes.Probed):
        user.verify(size)
    function, interpreted = user.function, _interpreted(user, size)
    expected = probes.values(function, size)
    for build, each in (
        (lambda: trace(function.py_func if is_jitted(function) else function, size), 0.15),
        (lambda: _called(_compiled(function, size, interpreted)), 6.0 + 3 * size),
    ):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            formula = build()
            if np.isfinite(expected).any() and probes.agree(_probed(formula, size), expected, size):
                return _Form(formula, each)
    return _Form(_called(interpreted), 5000.0 if size else 1500.0)


def _probed(formula: Formula, size: int) -> np.ndarray:
    """Return the values of the formula's machine code at the probes."""
    arguments = probes.arguments(size)
    address = routine(_apply, formula, arguments.shape[1], keep=False)
    run = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 5)(address)
    found = []
    for numbers in arguments:
        found.append(run(numbers.ctypes.data, 0, 0, 0, 0))
        vars(failure).clear()
    return np.array(found)


def _apply(formula: Formula, count: int, numbers: Memory) -> Lanes:
    return formula([numbers.each(index) for index in range(count)])


def _called(callback: Any) -> Formula:
    def call_for_each_lane(arguments: list[Lanes]) -> Lanes:
        count, emit = len(arguments), builder.get()
        by_column, numbers, found = map(Memory.scratch, (count * LANES, 2 * count + 1, LANES))
        for column, lanes in enumerate(arguments):
            by_column[column] = lanes
        signature = ir.FunctionType(ir.VoidType(), [DOUBLE.as_pointer()])
        address = ctypes.cast(getattr(callback, "ctypes", callback), ctypes.c_void_p).value
        with loop(0, LANES) as lane:
            for column in range(count):
                number = by_column.load(lane + column * LANES, 1)
                numbers.store(column, number)
                numbers.store(count + 1 + column, number)
            numbers.store(count, constant(math.nan, 1))  # it stays if the callback fails
            emit.call(emit.inttoptr(INTEGER(address), signature.as_pointer()), [numbers.pointer])
            found.store(lane, numbers.load(count, 1))
        return found[0]

    return call_for_each_lane


def _compiled(function: Any, size: int, interpreted: Any) -> Any:
    if not is_jitted(function):
        if mentions(function.__code__, _MISREAD_BY_NUMBA):
            raise TypeError("Numba might read it differently")
        function = numba.njit(function, boundscheck=True)
    count = 2 * size or 1
    on_numbers = numba.njit(
        (lambda numbers: function(numbers[:size], numbers[size:]))
        if size
        else (lambda numbers: function(numbers[0]))
    )

    @numba.cfunc(numba.void(numba.types.CPointer(numba.float64)))
    def call(pointer: Any) -> None:
        try:
            pointer[count] = on_numbers(numba.carray(pointer, 2 * count + 1)[count + 1 :])
        except Exception:
            interpreted(pointer)  # only the interpreter can say what went wrong

    return call


def _interpreted(user: UserFunction, size: int) -> Any:
    count = 2 * size or 1

    @_Callback
    def call(pointer: Any) -> None:
        try:
            if not vars(failure):
                check_stopped()
                pointer[count] = probes.evaluate(probes.latest(user), pointer[:count])
        except BaseException as error:  # ctypes would only print it
            failure.error = error

    return call
