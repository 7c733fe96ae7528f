"""Commits to Delta and Iceberg tables what their libraries can read but not write."""

import base64
import json
import string
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

_TO_Z85 = str.maketrans(
    string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
    string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
)


def vector(rows):
    return struct.pack("<I", 1681511377) + BitMap64(rows).serialize()


def framed(rows):
    data = vector(rows)
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def z85(data):
    return base64.b85encode(data, pad=True).decode().translate(_TO_Z85)


def logged(table, kind):
    """Return a Delta table's actions of one kind, oldest first."""
    commits = sorted(Path(table, "_delta_log").glob("*.json"))
    actions = [json.loads(line) for path in commits for line in path.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def commit(table, *actions):
    log = Path(table, "_delta_log")
    version = max(int(path.stem) for path in log.glob("*.json")) + 1
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def rename_in_delta(table, old, new):
    metadata = logged(table, "metaData")[-1]
    metadata["schemaString"] = metadata["schemaString"].replace(f'"{old}"', f'"{new}"')
    metadata["partitionColumns"] = [
        new if key == old else key for key in metadata["partitionColumns"]
    ]
    commit(table, {"metaData": metadata})


def delete_in_delta(table, add, rows, storage="u"):
    """Give a file a deletion vector, as Spark's DELETE does."""
    name, data = uuid.uuid4(), vector(rows)
    path = Path(table, "ab", f"deletion_vector_{name}.bin")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\1" + framed([0]) + framed(rows))
    place = {"u": "ab" + z85(name.bytes), "p": path.as_uri(), "i": z85(data)}[storage]
    described = {"storageType": storage, "pathOrInlineDv": place, "sizeInBytes": len(data)}
    described |= {"cardinality": len(rows)} | (
        {} if storage == "i" else {"offset": 1 + len(framed([0]))}
    )
    remove = {key: add.get(key) for key in ("path", "deletionVector", "dataChange")}
    commit(table, {"remove": remove}, {"add": add | {"deletionVector": described}})
    return path


def move_checkpoint_to_sidecar(table, version):
    """Make a checkpoint one of the second kind, whose files are listed apart."""
    log = Path(table, "_delta_log")
    old, part = log / f"{version:020}.checkpoint.parquet", log / "_sidecars/files.parquet"
    part.parent.mkdir()
    pq.write_table(pq.read_table(old, columns=["add", "remove"]), part)
    old.unlink()
    features = dict.fromkeys(
        ["readerFeatures", "writerFeatures"], ("deletionVectors", "v2Checkpoint")
    )
    actions = {
        "checkpointMetadata": {"version": version},
        "protocol": logged(table, "protocol")[-1] | features,
        "metaData": logged(table, "metaData")[-1],
        "sidecar": {"path": part.name, "sizeInBytes": part.stat().st_size, "modificationTime": 0},
    }
    lines = (json.dumps({kind: action}) for kind, action in actions.items())
    (log / f"{version:020}.checkpoint.{uuid.uuid4()}.json").write_text("\n".join(lines))
    (log / "_last_checkpoint").write_text(json.dumps({"version": version, "size": 4}))


def catalog_in(folder, **properties):
    from pyiceberg.catalog.sql import SqlCatalog

    properties = {"warehouse": f"file://{folder}"} | properties
    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", **properties)
    catalog.create_namespace("shop")
    return catalog


def delete_in_iceberg(table, data_file, *, rows=None, keys=None, as_vector=False):
    """Commit a delete file in this data file's partition: of its `rows`, or of these `keys`."""
    from pyiceberg import manifest as m
    from pyiceberg.table.snapshots import Operation, Snapshot, Summary
    from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate

    class Deletes(m.ManifestWriterV2):
        version = 3 if as_vector else 2

        def content(self):
            return m.ManifestContent.DELETES

        def new_writer(self):
            schema = self._with_partition(self.version)
            return m.AvroOutputFile(self._output_file, schema, "manifest_entry", schema, self._meta)

    stem = f"{table.location()}/metadata/{uuid.uuid4()}"
    fields = {"content": m.DataFileContent.POSITION_DELETES, "file_format": m.FileFormat.PARQUET}
    if keys is not None:
        ids = [int(field.metadata[b"PARQUET:field_id"]) for field in keys.flatten().schema]
        fields |= {"content": m.DataFileContent.EQUALITY_DELETES, "equality_ids": ids}
    else:
        keys = pa.table({"file_path": [data_file.file_path] * len(rows), "pos": rows})
    with table.io.new_output(f"{stem}.deletes").create() as file:
        if as_vector:
            file.write(b"PFA1" + framed([0]) + framed(rows))
            fields |= {
                "file_format": m.FileFormat.PUFFIN,
                "referenced_data_file": data_file.file_path,
                "content_offset": 4 + len(framed([0])),
                "content_size_in_bytes": len(framed(rows)),
            }
        else:
            pq.write_table(keys, file)
    deletes = m.DataFile.from_args(
        Deletes.version,
        file_path=f"{stem}.deletes",
        file_size_in_bytes=len(table.io.new_input(f"{stem}.deletes")),
        partition=data_file.partition,
        record_count=len(keys),
        **fields,
    )
    parent, spec = table.current_snapshot(), table.specs()[data_file.spec_id]
    number, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
    output = table.io.new_output(f"{stem}-m0.avro")
    with Deletes(spec, table.schema(), output, number, "null") as writer:
        writer.add(m.ManifestEntry.from_args(snapshot_id=number, data_file=deletes))
    output = table.io.new_output(f"{stem}.avro")
    with m.write_manifest_list(2, output, number, parent.snapshot_id, sequence, "null") as listing:
        listing.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=number,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        manifest_list=output.location,
        summary=Summary(Operation.DELETE),
    )
    head = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=number)
    table._do_commit((AddSnapshotUpdate(snapshot=snapshot), head), ())
