"""Delta Lake tables, whose logs `deltalake` replays."""

import base64
import json
import posixpath
import re
import string
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyarrow import types

from dasknw.storage.filesystems import is_concurrent
from dasknw.storage.places import Disk, Place, plain_url, read_bytes
from dasknw.storage.requests import StorageOptions, map_requests, reaching, redact
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.snapshots.columns import Column
from dasknw.storage.snapshots.vectors import positions, unframed

# The protocol forbids reading a table that has a reader feature which the reader does not know.
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}
_PHYSICAL_NAME, _ID = b"delta.columnMapping.physicalName", b"delta.columnMapping.id"
_LOG_ENTRY = re.compile(
    r"(?P<version>\d{20})(?P<checkpoint>\.checkpoint(\.\d{10}\.(?P<parts>\d{10})|\.[\w-]{36})?)?"
    r"\.(json|parquet)"
)
# Z85 is base 85 in another alphabet.
_FROM_Z85 = str.maketrans(
    string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
    string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)


class DeltaSnapshot(Snapshot):
    """The latest version of the table in the folder `root`."""

    def __init__(self, place: Place, root: str, storage_options: StorageOptions) -> None:
        self._place, self._root, location = place, root, place.file_url(root)
        with tempfile.TemporaryDirectory() as copy:
            if not isinstance(place, Disk):
                with reaching(location, storage_options):
                    _copy_log(place, root, Path(copy), is_concurrent(location, storage_options))
            table = DeltaTable(Path(root if isinstance(place, Disk) else copy).as_uri())
            metadata, protocol, version = table.metadata(), table.protocol(), table.version()
            schema, actions = pa.schema(table.schema().to_arrow()), table.get_add_actions()
        mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        keys = metadata.partition_columns
        super().__init__(
            f"the Delta table {redact(location)}",
            storage_options,
            location,
            str(metadata.id),
            {"format": "delta", "table": location, "version": version},
            {field.name: _column(field, mapping, field.name not in keys) for field in schema},
        )
        features = {name.removesuffix("-preview") for name in protocol.reader_features or ()}
        if unknown := sorted(features - _FEATURES):
            raise self.refusal(
                f"it uses the feature {unknown[0]}. Export its rows to plain Parquet."
            )
        self._features, self._actions = features, pa.table(actions)
        if not len(self._actions):
            return
        listed = map(self._listed, ("path", "size_bytes", "modification_time"))
        self.files = [
            self.data_file(self._url(unquote(path)), size, milliseconds / 1000)
            for path, size, milliseconds in zip(*listed, strict=True)
        ]
        self.constants = self._listed("partition") if keys else [{} for _ in self.files]
        self.order = [
            ([*values.values()], file.modified)
            for values, file in zip(self.constants, self.files, strict=True)
        ]

    def bounds(self, column: Column) -> tuple[pa.Array, pa.Array] | None:
        kind = column.type
        # Statistics are JSON, which may round a decimal, or have the type before it was widened.
        widened = "typeWidening" in self._features and kind in (pa.float64(), pa.timestamp("us"))
        if not column.aliases or types.is_decimal(kind) or widened:
            return None
        try:
            low, high = (
                pc.struct_field(self._actions[end], [column.aliases[0]]).combine_chunks()
                for end in ("min", "max")
            )
        except (KeyError, pa.ArrowInvalid):  # the log has none for it
            return None
        if types.is_timestamp(kind):  # writers cut times to milliseconds
            high = pc.add(high, pa.scalar(1, pa.duration("ms")))
            low = pc.subtract(low, pa.scalar(1, pa.duration("ms")))
        elif types.is_string(kind):  # and text to a prefix
            high = pc.binary_join_element_wise(high.cast(kind), chr(sys.maxunicode), "")
        return low, high

    def deleted(self, chosen: Sequence[int]) -> Callable[[int], np.ndarray | None]:
        if "deletionVectors" not in self._features:
            return lambda at: None
        vectors = self._listed("deletion_vector")
        return lambda at: vectors[at] and self._positions(**vectors[at])

    def _positions(
        self,
        storageType: str,
        pathOrInlineDv: str,
        offset: int | None,
        sizeInBytes: int,
        cardinality: int,
    ) -> np.ndarray:
        text, start = pathOrInlineDv, 1 if offset is None else offset
        if storageType == "i":  # in the log itself
            return positions(_z85(text)[:sizeInBytes], cardinality)
        if storageType == "u":  # a folder, and the UUID that names the file
            name = f"deletion_vector_{uuid.UUID(bytes=_z85(text[-20:]))}.bin"
            url = self._url(posixpath.join(text[:-20], name))
        else:
            url = self._url(unquote(text))
        blob = read_bytes(url, self.storage_options, start, start + sizeInBytes + 8)
        return positions(unframed(blob), cardinality)

    def _listed(self, name: str) -> list:
        return self._actions[name].to_pylist()

    def _url(self, path: str) -> str:
        """A shallow clone names the files of its source in full."""
        if re.match(r"/|[\w+.-]+:/", path):
            return plain_url(path)
        return self._place.file_url(f"{self._root}/{path}")


def _column(field: pa.Field, mapping: str, stored: bool = True) -> Column:
    """A partition column is not `stored`: only the log has its values."""
    kind, notes = field.type, (field.metadata or {}) if mapping != "none" else {}
    inner = [kind.field(at) for at in range(kind.num_fields)]
    inner = [kind.key_field, kind.item_field] if types.is_map(kind) else inner
    return Column.of(
        field.name,
        kind,
        [_column(child, mapping) for child in inner],
        id=int(notes[_ID]) if stored and mapping == "id" and _ID in notes else None,
        aliases=(notes.get(_PHYSICAL_NAME, field.name.encode()).decode(),) * stored,
    )


def _z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_FROM_Z85))


def _copy_log(place: Place, root: str, folder: Path, concurrent: bool) -> None:
    """Copy the log since its last complete checkpoint.

    `deltalake` has store clients of its own, which find endpoints, regions and credentials
    otherwise than fsspec does. Given a copy, it reads the log from where the data will be read.
    """
    log, copy = f"{root}/_delta_log", folder / "_delta_log"
    (copy / "_sidecars").mkdir(parents=True)

    def fetch(name: str) -> None:
        (copy / name).write_bytes(place.read(f"{log}/{name}"))

    # The names say which that is. `_last_checkpoint` is only a hint, and may be stale.
    entries = [*filter(None, map(_LOG_ENTRY.fullmatch, place.names(log)))]
    found = Counter((e["version"], int(e["parts"] or 1)) for e in entries if e["checkpoint"])
    first = max((version for (version, parts), n in found.items() if n >= parts), default="")
    names = [entry.string for entry in entries if entry["version"] >= first]
    map_requests(fetch, names, concurrent)
    parts = {path for name in names if "checkpoint" in name for path in _sidecars(copy / name)}
    map_requests(fetch, [f"_sidecars/{posixpath.basename(path)}" for path in parts], concurrent)


def _sidecars(checkpoint: Path) -> list[str]:
    """Return the files that hold the rest of a checkpoint."""
    if checkpoint.suffix == ".json":
        actions = [json.loads(line) for line in checkpoint.read_bytes().splitlines() if line]
    else:
        actions = pq.ParquetFile(checkpoint).read(["sidecar"]).drop_null().to_pylist()
    return [unquote(action["sidecar"]["path"]) for action in actions if action.get("sidecar")]
