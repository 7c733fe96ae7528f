"""No container engine is needed: the services' own commands run here as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from services import Processes, free_port, wait_until

ROOT = Path(__file__).parent.parent
COMPOSE = ROOT / "docker-compose.yml"


def test_compose_accepts_the_file_and_it_is_confined():
    if not (binary := shutil.which("docker-compose")):
        pytest.skip("needs docker-compose on PATH")
    command = binary, "--file", COMPOSE, "config", "--format", "json"
    services = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
        "services"
    ]

    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for name, service in services.items():
        assert int(service["mem_limit"]) >= 1 << 30
        assert "healthcheck" in service or name == "demo"
        dockerfile = Path(service["build"]["context"], service["build"]["dockerfile"])
        assert re.findall(r"^USER (.*)", dockerfile.read_text(), re.MULTILINE) == ["1000"]


def test_the_services_score_the_nightly_job(tmp_path):
    # The container's folder, host name and ports become this machine's.
    text = COMPOSE.read_text().replace("/app", str(tmp_path))
    text = re.sub(r"(?<=--host )scheduler|scheduler(?=:\d)", "127.0.0.1", text)
    for port in ("8786", "8787", "8788"):
        text = text.replace(port, str(free_port()))
    services = yaml.safe_load(text)["services"]
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    image = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_STATE_HOME": str(tmp_path / "state"),
        "no_proxy": "127.0.0.1",
    }

    def up(name):
        environment = image | services[name].get("environment", {})
        return processes.start(*shlex.split(services[name]["command"]), env=environment)

    def healthy(name):
        test = services[name]["healthcheck"]["test"]
        return processes.start("sh", "-c", test, env=image).wait() == 0

    with Processes(tmp_path / "logs") as processes:
        _, worker, demo = map(up, ["scheduler", "worker", "demo"])
        assert demo.wait() == 0, demo.log.read_text()
        wait_until(lambda: "Registered to" in worker.log.read_text())
        nightly = up("nightly")
        wait_until(lambda: re.search(r": (done|failed)", nightly.log.read_text()))
        assert all(map(healthy, ["scheduler", "worker", "nightly"])), nightly.log.read_text()
        nightly.terminate()
        assert nightly.wait() == 0

    output = tmp_path / "demo/results/nightly/2013-12-31"
    queries = pd.read_parquet(tmp_path / "demo/data/flights/day=2013-12-31")
    assert pd.read_parquet(output)["prediction"].count() == len(queries)
    assert len(json.loads((output / "_run.json").read_text())["peak_memory"]) == 2
