"""driftgate as an operator runs it: a process, with its ports and its log."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from driftgate.runs.ledger import Ledger

DRIFTGATE = (sys.executable, "-m", "driftgate")


def eventually(condition, seconds=30):
    """The first true value of `condition()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def fetch(url, body=None):
    """The status and the parsed body."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=600) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


@dataclass
class ProxyProcess:
    process: subprocess.Popen
    folder: Path
    log: Path

    def events(self, name):
        lines = self.log.read_text().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [event for event in events if event["event"] == name]

    def listening(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.events("listening")

    @property
    def url(self):
        return self.events("listening")[0]["url"]

    @property
    def admin(self):
        return self.events("listening")[0]["admin"]

    def verdict(self):
        return fetch(self.admin + "/verdict")[1]

    def records(self, count, seconds=30):
        eventually(lambda: sum(self.verdict()["audits"].values()) >= count, seconds)
        ledger = Ledger(str(self.folder / "driftgate.db"))
        records = list(ledger.records(self.verdict()["run"]["id"]))
        ledger.close()
        return records


@contextmanager
def serve(folder, candidate, reference, *flags, command=DRIFTGATE):
    """`driftgate serve`, ready, knowing both servers and auditing everything. It runs in `folder`."""
    folder.mkdir(exist_ok=True)
    log = folder / "serve.log"
    ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    arguments = ["serve", "--candidate", candidate, "--reference", reference, "--sample-rate", "1", *ports]
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, *arguments, *flags], cwd=folder, stderr=stderr)
    try:
        proxy = ProxyProcess(process, folder, log)
        eventually(proxy.listening)
        eventually(lambda: fetch(proxy.admin + "/readyz")[0] == 200)
        eventually(lambda: all(map(proxy.verdict()["run"].get, ("candidate", "reference"))))
        yield proxy
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def lab(*flags, command=DRIFTGATE):
    """The URL of a `driftgate lab`."""
    arguments = [*command, "lab", "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def driftgate(*arguments, **options):
    return subprocess.run([*DRIFTGATE, *arguments], capture_output=True, text=True, check=False, **options)
