"""Print the figures in docs/reference/logs.md: `python bench/log_reading.py [MEGABYTES]`.

Each layout is read at two sizes, each time in a process of its own. Time is linear if the cost of a
megabyte is the same at both. The logs are written to the temporary folder and deleted.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from driftgate.offline.logs import LoggedRequest, read_log

TURN = {"role": "user", "content": 'List the parts of a "butt" hinge [brass], 雨.\n' * 20}
BODY = json.dumps({"model": "demo", "messages": [TURN] * 4, "temperature": 0.7, "max_tokens": 256})
CALL = {"method": "POST", "url": "http://engine.example/v1/chat/completions", "postData": {"text": BODY}}
ENTRY = json.dumps({"startedDateTime": "2026-03-02T09:00:00Z", "request": CALL})
PARTS = [{"role": "user", "parts": [{"type": "text", "content": TURN["content"]}]}] * 4
SPAN = {"attributes": [{"key": "gen_ai.input.messages", "value": {"stringValue": json.dumps(PARTS)}}]}
BATCH = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]})
OBSERVATION = json.dumps({"trace_id": "a", "type": "GENERATION", "input": json.dumps([TURN] * 4)})
PAYLOAD = f"1 {'ab' * 12} 1772442000000000000\nPOST /v1/chat/completions HTTP/1.1\r\n\r\n{BODY}\n🐵🙈🙉\n"

# The start, a record, what is between records, the end, and the share of MEGABYTES to write.
LAYOUTS = {
    "JSON Lines": ("", BODY, "\n", "\n", 1),
    "array on one line": ("[", BODY, ",", "]", 0.3),
    "HAR on one line": ('{"log": {"entries": [', ENTRY, ",", "]}}", 0.3),
    "access log": ("", json.dumps({"uri": "/v1/chat/completions", "request_body": BODY}), "\n", "\n", 0.1),
    "OTLP JSON": ("", BATCH, "\n", "\n", 0.1),
    "Langfuse": ("", OBSERVATION, "\n", "\n", 0.1),
    "GoReplay": ("", PAYLOAD, "", "", 0.1),
}


def read(path: str) -> None:
    start = time.process_time()
    requests = sum(isinstance(item, LoggedRequest) for item in read_log(path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([requests, time.process_time() - start, peak / 1e6]))


def measure(layout: str, megabytes: float) -> tuple[float, float]:
    start, record, between, end, _ = LAYOUTS[layout]
    count = max(1, round(megabytes * 1e6 / len(record + between)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"
        with path.open("w", encoding="utf-8") as file:
            file.write(start + record)
            file.writelines(between + record for _ in range(count - 1))
            file.write(end)
        requests, seconds, peak = json.loads(
            subprocess.check_output([sys.executable, __file__, "read", path])
        )
    assert requests == count
    return seconds, peak


def main(megabytes: float) -> None:
    print("| Layout | Size | CPU time | Peak memory | Time per MB, against a tenth of the size |")
    print("|---|---|---|---|---|")
    for layout, (*_, share) in LAYOUTS.items():
        size = megabytes * share
        (short, _), (seconds, peak) = measure(layout, size / 10), measure(layout, size)
        print(f"| {layout} | {size:.0f} MB | {seconds:.1f} s | {peak:.0f} MB | {seconds / short / 10:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["read"]:
        read(sys.argv[2])
    else:
        main(float(sys.argv[1]) if sys.argv[1:] else 1000)
