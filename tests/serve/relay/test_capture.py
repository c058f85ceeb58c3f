import gzip
import json
import threading
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from driftgate.core.config import ConfigError
from driftgate.offline.logs import read_log
from driftgate.serve.relay import capture
from tests.support.servers import CHAT, chat, completion


async def test_every_generation_request_is_captured_in_order_without_credentials(
    start_lab, start_proxy, tmp_path
):
    path, before = tmp_path / "capture.jsonl", time.time()
    bodies = [chat("🦊\n", metadata={}, stream=True, schema={"b": 1, "a": 2}), completion(), chat("zipped")]
    async with AsyncExitStack() as running:
        proxy = await start_proxy(await start_lab(), within=running, sample_rate=0.5, capture=path)
        await proxy.post(
            bodies[0] | {"api_key": "sk-body", "metadata": {"authorization": "sk-nested"}},
            CHAT + "?key=sk-query",
            headers={"Authorization": "sk-header"},
        )
        await proxy.post(bodies[1])
        await proxy.post({"prompt": "a"}, "/tokenize")
        zipped = gzip.compress(json.dumps(bodies[2]).encode())
        async with proxy.client.post(proxy.url + CHAT, data=zipped, headers={"Content-Encoding": "gzip"}):
            pass
    logged = list(read_log(path))
    assert [json.dumps(each.body) for each in logged] == [json.dumps(body) for body in bodies]
    assert [each.endpoint for each in logged] == ["chat", "completions", "chat"]
    assert before <= logged[0].arrival <= logged[2].arrival <= time.time()
    assert (b"sk-" in path.read_bytes(), path.stat().st_mode & 0o077) == (False, 0)


def write(path, numbers, max_bytes=1 << 20):
    files = capture.Capture(path, max_bytes, older_files=2)
    for number in numbers:
        files.add("completions", json.dumps(completion(f"{number:0100}")).encode(), "identity")
    files.close()
    return files.state()


def test_it_rotates_between_whole_lines_and_keeps_the_newest_files(tmp_path):
    write(tmp_path / "c", range(20), max_bytes=600)
    kept = [int(each.body["prompt"]) for name in ("c.2", "c.1", "c") for each in read_log(tmp_path / name)]
    assert (kept, len(list(tmp_path.iterdir()))) == (list(range(14, 20)), 3)


def test_a_line_that_a_crash_cut_off_costs_no_other(tmp_path):
    write(tmp_path / "c", [1])
    with (tmp_path / "c").open("a") as file:
        file.write('{"driftgate_capture": 1, "ti')
    write(tmp_path / "c", [2])
    assert [type(each).__name__ for each in read_log(tmp_path / "c")] == [
        "LoggedRequest",
        "Unusable",
        "LoggedRequest",
    ]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_counted():
    assert write(Path("/dev/full"), range(3)) == {"written": 0, "dropped": 3}


def test_a_stuck_disk_holds_bounded_memory(tmp_path, monkeypatch):
    unstuck = threading.Event()
    monkeypatch.setattr(capture, "MAX_WAITING_BYTES", 10_000)
    monkeypatch.setattr(capture._PrivateFiles, "emit", lambda self, record: unstuck.wait())
    files = capture.Capture(tmp_path / "c", 1 << 20, 1)
    for _ in range(100):
        files.add("chat", b'{"a": "%s"}' % (b"x" * 1000), "identity")
    assert files.state() == {"written": 0, "dropped": 93}
    unstuck.set()
    files.close()


def test_a_capture_that_cannot_be_opened_is_an_error_at_start(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        capture.Capture(tmp_path / "missing" / "c", 1, 1)
