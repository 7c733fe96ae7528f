import gc
import os
import shutil
import uuid
from typing import NamedTuple

import pytest
from services import DaskCluster, Processes, free_port, listening, wait_until

# No test may reach the developer's own cluster or cloud account.
for name in [name for name in os.environ if name.startswith(("AWS_", "DASK_SCHEDULER"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="nobody",
    AWS_SECRET_ACCESS_KEY="nothing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)
# The reference's small matrices gain nothing from threads, which would spin on other tests' cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Searching the imported libraries for garbage would take a tenth of the run."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


class Bucket(NamedTuple):
    url: str
    storage_options: dict


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The address of a `dask scheduler` with two workers. Tests must leave it unharmed."""
    with DaskCluster(tmp_path_factory.mktemp("cluster")) as running:
        running.add_workers(2)
        yield running.address


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The storage options of an S3 server on loopback."""
    binary = shutil.which(os.environ.get("DASKNW_MINIO") or "minio")
    if not binary:
        pytest.skip("needs MinIO: put minio on PATH, or its path in DASKNW_MINIO")
    binary = os.path.abspath(binary)
    port, key, secret = free_port(), "dummy-key-4f1c", "dummy-secret-9b7e"
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with Processes(tmp_path_factory.mktemp("minio")) as processes:
        address = f"127.0.0.1:{port}"
        server = processes.start(
            binary, "server", "data", "--address", address, "--certs-dir", "certs", env=settings
        )
        wait_until(lambda: listening(port) and "API:" in server.log.read_text())
        yield {
            "key": key,
            "secret": secret,
            "endpoint_url": f"http://{address}",
            "client_kwargs": {"region_name": "us-east-1"},
        }


@pytest.fixture
def s3(minio):
    """A fresh bucket: `url, storage_options = s3`."""
    import s3fs

    name = f"test-{uuid.uuid4().hex}"
    s3fs.S3FileSystem(**minio).call_s3("create_bucket", Bucket=name)
    return Bucket(f"s3://{name}", dict(minio))
