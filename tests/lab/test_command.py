import json
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from click.testing import CliRunner

from driftgate.cli.lab import lab
from driftgate.lab import Faults
from driftgate.lab.config import FAULTS, parse_faults

EXTRA = ("huggingface_hub", "ml_dtypes", "safetensors", "tokenizers")


def test_it_serves_without_the_extra_prints_its_url_and_stops_cleanly():
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({EXTRA})); from driftgate.cli.lab import lab; lab()"
    )
    options = ["--listen", "127.0.0.1:0", "--dtype", "bfloat16", "--served-name", "m", "--fault", "kv-bits=4"]
    with subprocess.Popen(
        [sys.executable, "-c", script, *options], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            request = Request(f"{url}/v1/completions", json.dumps({"model": "m", "prompt": "The"}).encode())
            with build_opener(ProxyHandler({})).open(request) as response:
                assert json.load(response)["usage"]["completion_tokens"] > 0
        finally:
            process.terminate()
        assert process.stdout.read() == ""
    assert process.returncode == 0


def test_every_fault_can_be_named():
    specs = "weight-bits=4 kv-bits=8 rope-base=1e4 rope-from=1024"
    specs += " scoring-offset-after=50 scoring-shift ignore-salt"
    assert parse_faults(specs.split()) == Faults(4, 8, 10000, 1024, 50, True, True)
    assert sorted(FAULTS) == sorted(name.replace("_", "-") for name in vars(Faults()))
    assert parse_faults(["nan-after=0", "ignore-top-k"]) == Faults(nan_after=0, ignore_top_k=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fault gremlins", "unknown fault 'gremlins'"),
        ("--fault weight-bits", "weight-bits=N"),
        ("--fault weight-bits=1", "from 2 to 16"),
        ("--fault rope-base=nan", "finite"),
        ("--fault rope-from=10", "needs rope-base"),
        ("--fault rope-base=10 --fault rope-from=4096", "context of 4096"),
        ("--fault scoring-offset-after=-1", "0 or more"),
        ("--fault scoring-shift=2", "takes no value"),
        ("--listen nowhere", "HOST:PORT"),
        ("--listen 127.0.0.1:70000", "HOST:PORT"),
        ("--fault nan-after=-1", "0 or more"),
        ("--fault wrong-adapter", "needs an adapter"),
        ("--adapter lab", "the served name"),
        ("--api-key=", "must not be empty"),
        ("--model smollm2", "driftgate[lab]"),
    ],
)
def test_bad_usage_exits_2_and_says_why(monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    result = CliRunner().invoke(lab, ["--listen", "127.0.0.1:0", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_taken_port_exits_2():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(lab, ["--listen", f"127.0.0.1:{taken.getsockname()[1]}"])
    assert result.exit_code == 2
    assert "cannot listen" in result.stderr
