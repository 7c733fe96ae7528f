"""The one place that opens a filesystem, retries what is transient and keeps secrets quiet."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from dasknw.errors import DasknwError, InputError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

StorageOptions = Mapping[str, Any] | None
T = TypeVar("T")

PAUSES = (0.2, 1.0, 4.0)  # seconds before each retry, on top of those of the store's own client
REQUESTS_AT_ONCE = 32
HIDDEN = "***"

_TRANSIENT = {"EAGAIN", "EBUSY", "EIO", "EREMOTEIO"}  # how fsspec reports throttling and HTTP 5xx
_SECRET_NAME = re.compile(
    r"key|secret|token|pass|pwd|credential|auth|sig|cookie|connection_s", re.I
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]+\?)[^\s'\"]+")


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith(("file://", "local://"))


def local_path(url: str) -> str:
    """Return the absolute path that a local URL or path stands for."""
    return os.path.abspath(os.path.expanduser(re.sub("^(file|local)://", "", url)))


def open_filesystem(
    url: str, storage_options: StorageOptions = None
) -> tuple["AbstractFileSystem", str]:
    """Return the filesystem that holds `url`, and the path within it."""
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), local_path(url)
    try:
        # fsspec shares instances, so a cached listing would hide new files from the next run.
        return fsspec.url_to_fs(url, **{"use_listings_cache": False, **(storage_options or {})})
    except (ImportError, TypeError, ValueError) as error:
        message = f"Cannot open {url}: {error}. Check the URL and `storage_options`."
        raise InputError(redact(message, storage_options)) from None


def redact(text: str, storage_options: StorageOptions = None) -> str:
    """Hide the logins and query strings of URLs, and the secret values of `storage_options`."""
    for secret in sorted(_secrets(storage_options), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str) and value:
        yield value


def retry(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, and again after a pause if the network or the store faltered."""
    for pause in PAUSES:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            dropped = isinstance(error, ConnectionError | TimeoutError)
            if not dropped and errno.errorcode.get(error.errno or 0) not in _TRANSIENT:
                raise
            time.sleep(pause)
    return function(*args, **kwargs)


@contextmanager
def reaching(url: str, storage_options: StorageOptions = None) -> Iterator[None]:
    """Turn a store's failure into an error that names `url` and holds no secret."""
    try:
        yield
    except (DasknwError, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError):
        message = f"{url} does not exist. Check the path."
        raise InputError(redact(message, storage_options)) from None
    except PermissionError as error:
        message = f"Access to {url} was refused: {error}. Check permissions and `storage_options`."
        raise InputError(redact(message, storage_options)) from None
    except Exception as error:  # each store's client has exceptions of its own
        message = f"Cannot reach {url}: {type(error).__name__}: {error}"
        raise DasknwError(redact(message, storage_options)) from None


def map_requests(function: Callable[[Any], T], items: Sequence[Any], remote: bool) -> list[T]:
    """Apply `function` to each item: many at once if each call waits on a network."""
    if not remote:
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "dasknw-request") as pool:
        return list(pool.map(function, items))
