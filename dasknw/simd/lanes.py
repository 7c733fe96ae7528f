"""Vector arithmetic for the hot loops, written as plain Python and traced by Numba.

An operator on `Lanes` computes nothing: it emits one vector instruction. Python's own loops and
branches around it run once, at compile time. So one definition of a kernel, a metric or a sum
is specialised for each job, and is vectorised without relying on the optimiser's goodwill.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

LANES = 8  # queries that are computed side by side
# The floats in one of this processor's vector registers, and how many such registers it has.
_FEATURES = binding.get_host_cpu_features()
WIDTH, REGISTERS = (8, 32) if _FEATURES.get("avx512f") else (4, 16)
DOUBLE, SINGLE, INTEGER = ir.DoubleType(), ir.FloatType(), ir.IntType(64)

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _operator(
    emit: str, *leading: str, swap: bool = False, result: str = "same"
) -> Callable[..., Any]:
    def apply(self: Any, other: Any) -> Any:
        operands = [self.value, self.like(other).value]
        value = getattr(builder.get(), emit)(*leading, *operands[:: -1 if swap else 1])
        return Mask(value) if result == "mask" else type(self)(value)

    return apply


class Traced:
    __array_priority__ = 1000  # so that NumPy's scalars leave the arithmetic to us

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def like(self, other: Any) -> Any:
        """Return `other`, with a Python number made a constant of this value's type."""
        if isinstance(other, Traced):
            return other
        number = int(other) if isinstance(self, Index) else float(other)
        return type(self)(ir.Constant(self.value.type, number))

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot steer Python: use `when` or `select`")


class Mask(Traced):
    __and__, __or__ = _operator("and_"), _operator("or_")

    def __invert__(self) -> "Mask":
        return Mask(builder.get().not_(self.value))

    def any(self) -> "Mask":
        bits = builder.get().bitcast(self.value, ir.IntType(self.value.type.count))
        return Mask(builder.get().icmp_unsigned("!=", bits, bits.type(0)))

    def all(self) -> "Mask":
        return ~(~self).any()

    def as_index(self) -> "Index":
        """Return 1 or 0, for a mask of one lane such as `any` gives."""
        return Index(builder.get().zext(self.value, INTEGER))

    def select(self, yes: Any, no: Any) -> "Lanes":
        model = yes if isinstance(yes, Traced) else no if isinstance(no, Traced) else None
        model = constant(0, getattr(self.value.type, "count", LANES)) if model is None else model
        return Lanes(builder.get().select(self.value, model.like(yes).value, model.like(no).value))


class Index(Traced):
    """A 64-bit integer, or a vector of them."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__ = _operator("sub"), _operator("sdiv")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __and__, __or__ = _operator("and_"), _operator("or_")

    def min(self, other: "Index | int") -> "Index":
        emit, limit = builder.get(), self.like(other).value
        return Index(emit.select(emit.icmp_signed("<", self.value, limit), self.value, limit))

    def in_lanes(self) -> "Lanes":
        """Return one integer as a float, in every lane."""
        number = builder.get().sitofp(self.value, DOUBLE)
        return Lanes(builder.get().bitcast(number, ir.VectorType(DOUBLE, 1))).shuffled([0] * LANES)

    def nonzero(self) -> Mask:
        return Mask(builder.get().icmp_signed("!=", self.value, self.like(0).value))

    def as_bits_of_floats(self) -> "Lanes":
        return Lanes(
            builder.get().bitcast(self.value, ir.VectorType(DOUBLE, self.value.type.count))
        )


class Lanes(Traced):
    """A vector of floats."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swap=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (  # type: ignore[assignment]
        _operator("fcmp_ordered", test, result="mask")
        for test in ("<", "<=", ">", ">=", "==", "!=")
    )

    @property
    def width(self) -> int:
        return self.value.type.count

    def _intrinsic(self, name: str, *others: Any) -> "Lanes":
        emit, type_ = builder.get(), self.value.type
        operands = [self.value, *(self.like(other).value for other in others)]
        suffix = f"v{self.width}f{64 if type_.element == DOUBLE else 32}"
        signature = ir.FunctionType(type_, [type_] * len(operands))
        function = cgutils.get_or_insert_function(emit.module, signature, f"llvm.{name}.{suffix}")
        return Lanes(emit.call(function, operands))

    def __neg__(self) -> "Lanes":
        return self * -1.0

    def __abs__(self) -> "Lanes":
        return self._intrinsic("fabs")

    def __pow__(self, power: Any) -> "Lanes":
        if power == 0.5:
            return self.sqrt()
        if power != int(power) or not 1 <= power <= 64:
            return self._intrinsic("pow", power)
        if power == 1:
            return self
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def fma(self, factor: Any, addend: Any) -> "Lanes":
        """Return self * factor + addend."""
        return self._intrinsic("fmuladd", factor, addend)

    def sqrt(self) -> "Lanes":
        return self._intrinsic("sqrt")

    def power(self, p: float) -> "Lanes":
        """As `**`, from 0 up and for p above 0, with no call to the C library."""
        from dasknw.simd.powers import power

        return power(self, p)

    def ceil(self) -> "Lanes":
        return self._intrinsic("ceil")

    def max(self, other: Any) -> "Lanes":
        return (self > other).select(self, other)

    def min(self, other: Any) -> "Lanes":
        return (self < other).select(self, other)

    def bits(self) -> Index:
        return Index(builder.get().bitcast(self.value, ir.VectorType(INTEGER, self.width)))

    def shuffled(self, order: list[int], more: "Lanes | None" = None) -> "Lanes":
        """Return these lanes. Those of `more` are numbered on from its own."""
        more = self if more is None else more
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
        return Lanes(builder.get().shuffle_vector(self.value, more.value, mask))

    def total(self) -> "Lanes":
        """Return the sum of the lanes, as a vector of one."""
        if self.width == 1:
            return self
        half = self.width // 2
        return (self.shuffled([*range(half)]) + self.shuffled([*range(half, self.width)])).total()

    def greatest(self) -> "Lanes":
        """Return the greatest lane, in the first."""
        if self.width == 1:
            return self
        low, high = (list(range(self.width))[half::2] for half in (0, 1))
        return self.shuffled(low).max(self.shuffled(high)).greatest()

    def converted(self, element: ir.Type) -> "Lanes":
        if element == self.value.type.element:
            return self
        convert = builder.get().fpext if element == DOUBLE else builder.get().fptrunc
        return Lanes(convert(self.value, ir.VectorType(element, self.width)))


def constant(value: float, width: int = LANES, element: ir.Type = DOUBLE) -> Lanes:
    return Lanes(ir.Constant(ir.VectorType(element, width), float(value)))


def vector(values: Iterable[float]) -> Lanes:
    """Return a constant with its own value in each lane."""
    numbers = list(map(float, values))
    return Lanes(ir.Constant(ir.VectorType(DOUBLE, len(numbers)), numbers))


def joined(parts: list[Lanes]) -> Lanes:
    """Return vectors of one width, a power of two of them, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffled([*range(2 * low.width)], high)


def _index(value: Index | int) -> ir.Value:
    return value.value if isinstance(value, Index) else INTEGER(value)


class Memory:
    """An array of floats, known by its address."""

    def __init__(self, pointer: ir.Value, element: ir.Type = DOUBLE) -> None:
        self.pointer, self.element = builder.get().bitcast(pointer, element.as_pointer()), element

    @classmethod
    def scratch(cls, size: int, element: ir.Type = DOUBLE, zeroed: bool = True) -> "Memory":
        """Return room on the stack. Zeroing it on every call slows the innermost loops."""
        with builder.get().goto_entry_block():
            pointer = builder.get().alloca(ir.ArrayType(element, max(size, 1)))
            if zeroed:
                builder.get().store(pointer.type.pointee(None), pointer)
        pointer.align = 64
        return cls(pointer, element)

    def __add__(self, offset: Index | int) -> "Memory":
        return Memory(builder.get().gep(self.pointer, [_index(offset)]), self.element)

    def _vector(self, offset: Index | int, width: int) -> ir.Value:
        return builder.get().bitcast(
            (self + offset).pointer, ir.VectorType(self.element, width).as_pointer()
        )

    def load(self, offset: Index | int, width: int = LANES) -> Lanes:
        return Lanes(builder.get().load(self._vector(offset, width), align=4))

    def store(self, offset: Index | int, lanes: Lanes) -> None:
        builder.get().store(lanes.value, self._vector(offset, lanes.width), align=4)

    def each(self, offset: Index | int, width: int = LANES) -> Lanes:
        """Return one element, in every lane."""
        return self.load(offset, 1).shuffled([0] * width)

    def integer(self, offset: Index | int) -> Index:
        """Read an element that holds an int64."""
        emit = builder.get()
        return Index(emit.load(emit.bitcast((self + offset).pointer, INTEGER.as_pointer())))

    def address(self, offset: Index | int) -> "Memory":
        """Read an element that holds the address of other floats."""
        return Memory(builder.get().inttoptr(self.integer(offset).value, DOUBLE.as_pointer()))

    def store_integer(self, offset: Index | int, value: Index | int) -> None:
        emit = builder.get()
        emit.store(_index(value), emit.bitcast((self + offset).pointer, INTEGER.as_pointer()))

    def prefetch(self) -> None:
        emit, word = builder.get(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [self.pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(emit.module, signature, "llvm.prefetch.p0")
        emit.call(function, [self.pointer, word(0), word(3), word(1)])  # to read, soon, as data

    def __getitem__(self, row: Index | int) -> Lanes:
        return self.load(row * LANES)

    def __setitem__(self, row: Index | int, lanes: Lanes) -> None:
        self.store(row * LANES, lanes)


class Variable:
    """A value that a traced loop carries from one turn to the next."""

    def __init__(self, initial: Lanes) -> None:
        self._slot = cgutils.alloca_once_value(builder.get(), initial.value)

    @property
    def lanes(self) -> Lanes:
        return Lanes(builder.get().load(self._slot))

    @lanes.setter
    def lanes(self, lanes: Lanes) -> None:
        builder.get().store(lanes.value, self._slot)


@contextmanager
def loop(start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
    limits = _index(start), _index(stop), INTEGER(step)
    with cgutils.for_range_slice(builder.get(), *limits, intp=INTEGER) as (index, _):
        yield Index(index)


def blocks(count: Index, size: int) -> Iterator[list[Index]]:
    """Trace a loop's body twice: for `size` rows at a time, then for the rows left over."""
    whole = count // size * size
    with loop(0, whole, size) as first:
        yield [first + offset for offset in range(size)]
    if size > 1:
        with loop(whole, count) as row:
            yield [row]


def when(condition: Mask) -> AbstractContextManager:
    return builder.get().if_then(condition.value)
