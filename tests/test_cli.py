import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dasknw
from dasknw.batch.publishing import open_publication
from dasknw.cli import main
from dasknw.cli.commands import COMMANDS
from dasknw.cli.flags import given_options
from dasknw.cli.parser import parse
from dasknw.options import Job


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--features", "a, b", "--features=c"], {"features": ["a", "b", "c"]}),
        (["--target", '"price, net"'], {"target": ["price, net"]}),
        (["--train", "a,b", "--train", "c/*"], {"train": ["a", "b", "c/*"]}),
        (["--bandwidth", "0.1"], {"bandwidth": 0.1}),
        (["--bandwidth", "a=0.1,t=36h"], {"bandwidth": {"a": 0.1, "t": "36h"}}),
        (["--bandwidth", "a=1", "--bandwidth", "{b = 2}"], {"bandwidth": {"a": 1, "b": 2}}),
        (["--ordinal", '{size = ["S", "M"]}'], {"ordinal": {"size": ["S", "M"]}}),
        (["--ordinal", "a,b"], {"ordinal": ["a", "b"]}),
        (["--filters", '[["d", ">=", "{date-9d}"]]'], {"filters": [["d", ">=", "{date-9d}"]]}),
        (["--storage-options", "anon=true,k=a=="], {"storage_options": {"anon": True, "k": "a=="}}),
        (["--storage-options", '{"a": {"b": 1}}'], {"storage_options": {"a": {"b": 1}}}),
        (["--past-only", "t", "--gradient"], {"past_only": "t", "gradient": True}),
        (["--degree", "1", "--neighbors", "7"], {"degree": 1, "neighbors": 7}),
        (["--no-gradient", "--cache", ""], {"gradient": False, "cache": None}),
    ],
)
def test_flags_mean_what_keywords_do(flags, options):
    assert Job(**given_options(parse(COMMANDS, ["score", *flags]))) == Job(**options)


@pytest.fixture
def job(tmp_path):
    pq.write_table(pa.table({"x": [0, 1, 2], "y": [0, 10, None]}), tmp_path / "train.parquet")
    pq.write_table(pa.table({"x": [0]}), tmp_path / "query.parquet")
    (tmp_path / "job.toml").write_text(
        'train = "train.parquet"\nquery = "query.parquet"\noutput = "out"\n'
        'target = "y"\nfeatures = ["x"]\nbandwidth = 9'
    )
    return str(tmp_path / "job.toml")


def test_flags_override_the_file_and_json_is_alone_on_standard_output(job, capsys):
    assert main(["score", job, "--bandwidth", "1", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert dasknw.read(record["options"]["output"])["prediction"][0] == pytest.approx(3.775407)


@pytest.mark.parametrize(("command", "text"), [("score", "skipped    y: 1"), ("plan", "tasks")])
def test_summaries(job, capsys, command, text):
    assert main([command, job]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--bandwidth", "-1"], "bandwidth = '-1' is not valid"),
        (["--train", "nowhere"], "nowhere does not exist"),
        (["--filters", "x>1"], "Cannot read --filters x>1"),
        (["--filters", "x>1"], """quotes: --filters '[["year", "<", 2010]]'"""),
        (["--storage-options", "hunter2"], "Cannot read --storage-options. Give name=value"),
    ],
)
def test_a_bad_job_is_a_few_lines_and_status_2(job, capsys, flags, text):
    assert main(["score", job, *flags]) == 2
    out, err = capsys.readouterr()
    assert (out, text in err, "Traceback" in err) == ("", True, False)
    assert main(["score", job, *flags, "--debug"]) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, dasknw.__version__),
        (["--help"], 0, 'features = ["x", "y"]'),
        (["score", "--help"], 0, "--memory-limit"),
        ([], 2, "A first job"),
        (["score", "--bandwith", "1"], 2, "Did you mean '--bandwidth'?"),
        (["score", "--train", "a", "b", "c"], 2, "put a glob in quotes"),
    ],
)
def test_help_and_usage(capsys, arguments, status, text):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())


def test_a_small_job_imports_no_cluster_library(job):
    code = "import sys, dasknw.cli; dasknw.cli.main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "score", job]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "Scored" in modules
    assert not {"distributed", "sklearn", "matplotlib", "rich"}.intersection(modules)


def test_a_second_process_is_told_that_the_output_is_taken(job, tmp_path):
    with open_publication(str(tmp_path / "out")):
        command = [sys.executable, "-m", "dasknw", "score", job]
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1
    assert "Another run is writing" in second.stderr
    assert main(["score", job]) == 0


def test_a_list_with_spaces_is_explained(capsys):
    assert main(["score", "--features", "a", "b"]) == 2
    assert "--features a,b" in capsys.readouterr().err


def test_on_windows_the_command_stops_at_once(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main(["demo", str(tmp_path / "demo")]) == 1
    assert "WSL" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["score", "plan", "tune", "diagnose"])
def test_on_windows_a_job_from_python_stops_at_once(monkeypatch, name):
    run = getattr(dasknw, name)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(dasknw.DasknwError, match="WSL"):
        run(train="absent", query="absent", output="absent", target="y", features=["x"])
