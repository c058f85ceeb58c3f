import gzip
import json

import pytest
from structlog.testing import capture_logs

from driftgate.core.config import ConfigError
from driftgate.offline.logs import Inputs

GOOD = b'{"prompt": "a"}\n'
EMBEDDING = b'{"input": "a"}\n'


@pytest.fixture
def inputs_of(tmp_path):
    def inputs_of(*contents, **options):
        for number, content in enumerate(contents):
            (tmp_path / f"log{number}").write_bytes(content)
        return Inputs([tmp_path / f"log{number}" for number in range(len(contents))], **options)

    return inputs_of


@pytest.mark.parametrize(
    ("content", "unread", "rules_out_a_pass"),
    [
        (b"", {}, False),
        (EMBEDDING * 2, {}, False),
        (b'{"request_body": "-"}\n' * 2, {"unreadable": 2}, False),
        (b'{"unknown": "layout"}\n', {"unreadable": 1}, True),
        (EMBEDDING + b'{"prompt": "a', {"unreadable": 1}, True),
        (gzip.compress(GOOD)[:10] + b"\xff" * 20, {"unreadable": 1}, True),
        (b"server started\n", {}, True),
        (b'{"custom_id": "a", "response": {}}\n', {}, True),
    ],
)
def test_a_file_with_no_request_is_skipped_with_a_warning(inputs_of, content, unread, rules_out_a_pass):
    inputs = inputs_of(GOOD, content, GOOD, limit=1)
    with capture_logs() as logged:
        assert [entry.request.body for entry in inputs] == [{"prompt": "a"}]
    assert [(line["log_level"], line["file"][-4:]) for line in logged] == [("warning", "log1")]
    assert inputs.account()["unusable"]["skipped_file"] == 1
    assert (inputs.unread, "log1" in (inputs.why_no_pass or "")) == (unread, rules_out_a_pass)


def test_logs_with_no_request_between_them_are_refused_at_once(inputs_of):
    with pytest.raises(ConfigError, match="log0: holds no usable request"):
        inputs_of(EMBEDDING, b"")


def test_a_refused_file_still_stops_the_replay(inputs_of):
    with pytest.raises(ConfigError, match="log1: a zip archive"):
        inputs_of(GOOD, b"PK\x03\x04")


def test_a_lost_batch_counts_for_as_many_requests_as_a_whole_one(inputs_of):
    messages = {"stringValue": '[{"role": "user", "content": "a"}]'}
    spans = [{"attributes": [{"key": "gen_ai.input.messages", "value": messages}]}] * 50
    line = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()
    inputs = inputs_of(b"\n".join([line, line[:-9], line]))
    assert (len(list(inputs)), inputs.unread) == (100, {"unreadable": 50})


@pytest.mark.parametrize(("times", "warnings"), [(range(9, 0, -1), 1), ([1, 3, 2, 5, 4, 6], 0)])
def test_a_log_that_runs_backwards_gets_a_warning(inputs_of, times, warnings):
    inputs = inputs_of(b"".join(b'{"time": %d, "request": {"prompt": "a"}}\n' % time for time in times))
    with capture_logs() as logged:
        list(inputs)
    assert sum("newest" in line["event"] for line in logged) == warnings
