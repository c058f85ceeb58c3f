import json

import pytest

from driftgate.logs import Logged, read_log


@pytest.fixture
def read(tmp_path):
    """Reads bytes, text, or a list of lines in which anything but text is written as JSON."""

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
    """Each record's line, with its body or the reason why it has none."""

    def outcomes(content, **options):
        items = read(content, **options)
        return [(item.line, item.body if isinstance(item, Logged) else item.reason) for item in items]

    return outcomes
