import json

import pytest

from driftgate.offline.logs import LoggedRequest, read_log


@pytest.fixture
def read(tmp_path):
    """Reads a log given as bytes, text, or a list of lines. Lines that are not text are written as JSON."""

    def read(content, **options):
        if isinstance(content, list):
            content = "".join(
                (each if isinstance(each, str) else json.dumps(each)) + "\n" for each in content
            )
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_log(path, **options))

    return read


@pytest.fixture
def outcomes(read):
    """Reads a log, and gives each record's line number with its body, or the reason why it is unusable."""

    def outcomes(content, **options):
        items = read(content, **options)
        return [(item.line, item.body if isinstance(item, LoggedRequest) else item.reason) for item in items]

    return outcomes
