"""Compiles with Numba on first use, and keeps the machine code in a cache that is safe to share.

Numba's cache gives wrong numbers when two processes add different variants to one index, and
misses edits to other files. So each variant here has one signature and a folder of its own, in one
that is named for the source, its install and the processor. Racing processes write the same thing.
"""

import hashlib
import logging
import os
import sys
import threading
import types
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys

from dasknw.installation import source_digest

Floats = Annotated[np.ndarray, numba.float64[::1]]
Matrix = Annotated[np.ndarray, numba.float64[:, ::1]]
Indices = Annotated[np.ndarray, numba.int64[::1]]
IndexMatrix = Annotated[np.ndarray, numba.int64[:, ::1]]
# Arrays that came from another worker or from a cache may be read-only.
FloatsIn = Annotated[np.ndarray, numba.types.Array(numba.float64, 1, "C", readonly=True)]
MatrixIn = Annotated[np.ndarray, numba.types.Array(numba.float64, 2, "C", readonly=True)]
StridedIn = Annotated[np.ndarray, numba.types.Array(numba.float64, 2, "A", readonly=True)]
IndicesIn = Annotated[np.ndarray, numba.types.Array(numba.int64, 1, "C", readonly=True)]
BytesIn = Annotated[np.ndarray, numba.types.Array(numba.uint8, 1, "C", readonly=True)]

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# For helpers that only compiled code calls. Leaving out their wrappers saves compile time.
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = numba.njit(error_model="numpy", **_UNWRAPPED)
# For such helpers if they make no arrays: they then spend no time on counting references.
_BORROWING: dict[str, Any] = {"_nrt": False, "forceinline": True}
borrowing = numba.njit(error_model="numpy", **_BORROWING, **_UNWRAPPED)
_SOURCE = source_digest("model", "routes", "simd")  # now, before an upgrade can replace it
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_lock = threading.RLock()
_log = logging.getLogger("dasknw")


def compiled(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Compile a serial function that releases the GIL, for the types that it is annotated with."""

    tuples = any(hasattr(hint, "_fields") for hint in function.__annotations__.values())

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        return specialised(function)(*(map(_declared, args) if tuples else args), **kwargs)

    return call


def _types(annotated: Any) -> tuple:
    """Return Numba's types for a function's parameters, or for a named tuple's fields."""

    def of(hint: Any) -> Any:
        if hasattr(hint, "_fields"):
            return numba.types.BaseTuple.from_types(_types(hint), hint)
        return _SCALARS.get(hint) or hint.__metadata__[0]

    hints = get_type_hints(annotated, include_extras=True)
    return tuple(of(hint) for name, hint in hints.items() if name != "return")


def _declared(value: Any) -> Any:
    """Numba converts no field of a named tuple, so make read-only the arrays declared to be."""
    if not isinstance(value, tuple):
        return value
    fields = [each.view() if isinstance(each, np.ndarray) else _declared(each) for each in value]
    for each, declared in zip(fields, _field_types(type(value)), strict=True):
        if isinstance(each, np.ndarray):
            each.flags.writeable = declared.mutable
    return type(value)(*fields)


_field_types = cache(_types)


@cache
def specialised(function: Callable[..., Any], **constants: int) -> Callable[..., Any]:
    """As `compiled`, with these values for some of the function's global constants."""
    signature = _types(function)

    def build(named: Callable[..., Any], store: Any) -> Any:
        code: Any = numba.njit(nogil=True, error_model="numpy")(named)
        code._cache = store
        code.compile(signature)
        code.disable_compile()
        return code

    return variant(function, tuple(constants.items()), build, True, **constants)


_variants: dict[tuple, Any] = {}


def variant(
    function: Any, key: tuple, build: Callable[[Any, Any], Any], keep: bool = True, **names: Any
) -> Any:
    """Return `build(function, store)`, made once for each key, with `names` as extra globals.

    `store` is a cache for Numba. With `keep` it is on disk, so the key's `repr` must say all.
    """
    if (found := _variants.get((function, key))) is not None:
        return found
    with _lock:
        if (function, key) not in _variants:
            named = types.FunctionType(function.__code__, function.__globals__ | names)
            named.__qualname__ += "_" + hashlib.sha256(repr(key).encode()).hexdigest()[:24]
            _variants[function, key] = _built(named, build, cache_folder() if keep else None)
        return _variants[function, key]


def _built(function: Any, build: Callable[[Any, Any], Any], folder: Path | None) -> Any:
    if folder is None:
        return build(function, NullCache())
    folder /= f"{function.__module__}.{function.__qualname__}"
    try:
        if not _sealed(list(folder.glob("*/*.nb[ic]"))):
            _say_compiling()
            for path in folder.glob("*/*"):
                path.unlink(missing_ok=True)
        built = build(function, _Store(function, folder))
    except (OSError, RuntimeError):  # the disk is full, or Numba cannot use the folder
        return build(function, NullCache())
    with suppress(OSError):
        for path in folder.glob("*/*.nb[ic]"):
            _seal(path).touch()
    return built


class _Store(FunctionCache):
    """Numba's cache of one function, in a folder of our choice."""

    def __init__(self, function: Any, folder: Path) -> None:
        config: Any = numba.config
        theirs, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            super().__init__(function)
        finally:
            config.CACHE_DIR = theirs

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Start only Numba's runtime. Its own method imports the whole compiler, and SciPy."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def _seal(path: Path) -> Path:
    """An empty file named for an entry's checksum. Numba would run damaged code."""
    return path.with_suffix(f".{zlib.crc32(path.read_bytes()):08x}")


def _sealed(entries: list[Path]) -> bool:
    try:
        return len(entries) == 2 and all(_seal(path).exists() for path in entries)
    except OSError:
        return False


@cache
def _say_compiling() -> None:
    _log.info("Compiling for this processor. It takes a few seconds, the first time only.")


@cache
def cache_folder() -> Path | None:
    """Return the folder for this install and processor, or None if it cannot be written."""
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    # Numba keeps entries by the source's path and Python's version, and they must not meet.
    install = __file__, sys.version, numba.__version__
    digest = hashlib.sha256(repr((_SOURCE, install, processor)).encode())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("DASKNW_CACHE_DIR") or f"{home}/dasknw", digest.hexdigest()[:16])
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
