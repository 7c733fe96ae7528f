"""Machine code on disk saves time, and whatever happens to it changes no number."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dasknw

# One compiled loop, and variants of one routine in the order given: a Chebyshev series at 1, where
# it is the sum of its first `order` coefficients, here powers of 2.
PROGRAM = """
import ctypes, json, logging, sys
import numpy as np
from dasknw.routes.cells import moments
from dasknw.simd import routines
from dasknw.routes.pairwise import tree

logging.basicConfig(level=logging.INFO)
found = {"counts": tree.grouped(np.array([2, 0, 2]), 3, 0)[1].tolist()}
signature = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 5)
for order in sys.argv[1:]:
    series, points, out = 2.0 ** np.arange(20), np.ones(8), np.zeros(8)
    evaluate = signature(routines.routine(moments.evaluate, 1, int(order)))
    evaluate(series.ctypes.data, 1, points.ctypes.data, out.ctypes.data, 0)
    found[order] = out[0]
print(json.dumps(found))
"""
ORDERS = ("8", "12", "16")
RIGHT = {"counts": [1, 0, 2]} | {order: 2 ** int(order) - 1 for order in ORDERS}


def start(folder, orders=ORDERS, cwd=None):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *orders],
        env=os.environ | {"DASKNW_CACHE_DIR": str(folder)},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Check the numbers, and return the notices."""
    output, notices = process.communicate(timeout=120)
    assert process.returncode == 0, notices
    assert json.loads(output) == RIGHT
    return notices


def entries(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.nb[ic]")}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A folder that several processes filled at once, each in another order."""
    folder = tmp_path_factory.mktemp("compiled")
    processes = [start(folder, ORDERS[first:] + ORDERS[:first]) for first in range(len(ORDERS))]
    assert any("Compiling" in notices for notices in list(map(finish, processes)))
    return folder


def test_processes_that_start_together_leave_code_that_the_next_one_uses(raced):
    before = entries(raced)
    assert "Compiling" not in finish(start(raced))
    assert before
    assert entries(raced) == before


def test_functions_with_like_names_keep_their_own_code_and_load_without_the_compiler(tmp_path):
    source = (
        "from dasknw.simd.compiler import compiled\n@compiled\ndef {}(x: int) -> int: return {}"
    )
    for module, name, value in (("a", "scan", 1), ("b", "scan", 2), ("c", "_scan", 3)):
        (tmp_path / f"{module}.py").write_text(source.format(name, value))
    program = "import a, b, c, sys; print(c._scan(0), b.scan(0), a.scan(0), *sys.modules)"
    env = os.environ | {"DASKNW_CACHE_DIR": str(tmp_path / "compiled")}
    command = [sys.executable, "-c", program]
    subprocess.check_output(command, env=env, cwd=tmp_path)
    first = entries(tmp_path)
    words = subprocess.check_output(command, env=env, cwd=tmp_path, text=True).split()
    assert words[:3] == ["3", "2", "1"]
    assert len(first) == 6
    assert entries(tmp_path) == first
    assert "scipy.linalg" not in words


def test_a_second_install_of_the_same_source_leaves_the_first_warm(raced, tmp_path):
    folder = shutil.copytree(raced, tmp_path / "compiled")
    shutil.copytree(Path(dasknw.__file__).parent, tmp_path / "dasknw", copy_function=shutil.copy)
    first = entries(folder)
    assert "Compiling" in finish(start(folder, cwd=tmp_path))
    assert first.items() < entries(folder).items()
    assert "Compiling" not in finish(start(folder, cwd=tmp_path))


def zeroed(data):
    """Lose some of the machine code, and leave the file's length and structure as they were."""
    code = data.index(b"\x7fELF") + 64
    return data[:code] + bytes(256) + data[code + 256 :]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        pytest.param("*.nb[ic]", lambda data: data[: len(data) // 2], id="cut short"),
        pytest.param(
            "*.nbc",
            zeroed,
            id="zeroed",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="looks for an ELF header"),
        ),
    ],
)
def test_damaged_entries_are_compiled_again(raced, tmp_path, pattern, damage):
    folder = shutil.copytree(raced, tmp_path / "copy")
    damaged = {path: damage(path.read_bytes()) for path in folder.rglob(pattern)}
    for path, data in damaged.items():
        path.write_bytes(data)
    finish(start(folder))
    assert damaged
    assert not any(path.exists() and path.read_bytes() == data for path, data in damaged.items())


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()  # unlike a folder's permissions, this stops root too
    finish(start(tmp_path / "file" / "compiled"))
