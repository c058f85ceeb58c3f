"""A ledger holds no credential, and is not open to other users unless the operator opens it."""

import json
import os
import sqlite3
import stat
from contextlib import closing

import pytest

from driftgate.core.config import ConfigError
from driftgate.core.wire.credentials import without_credentials
from driftgate.runs.ledger import Ledger
from tests.runs.ledger.test_commands import export
from tests.runs.report.pages import clean, store
from tests.support.servers import chat

KEY = "sk-not-for-the-ledger"
MCP = {"type": "mcp", "server_label": "docs"}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ({"api_key": KEY, "apiKey": KEY, "X-Api-Key": KEY, "n": 1}, {"n": 1}),
        ({"aws_secret_access_key": KEY, "aws_session_token": KEY, "azure_ad_token": KEY}, {}),
        (
            {"api_base": f"https://{KEY}@a.example", "extra_headers": {"X": KEY}, "vertex_credentials": KEY},
            {},
        ),
        (
            {"extra_body": {"metadata": {"token": KEY, "team": "a"}}},
            {"extra_body": {"metadata": {"team": "a"}}},
        ),
        ({"fallbacks": [{"model": "b", "api_key": KEY}]}, {"fallbacks": [{"model": "b"}]}),
        (
            {"tools": [MCP | {"authorization": KEY, "headers": {"X": KEY}, "server_url": KEY}]},
            {"tools": [MCP]},
        ),
        ({"input": [{"tools": [MCP | {"authorization": KEY}]}]}, {"input": [{"tools": [MCP]}]}),
        ({"mcp_servers": [{"url": f"https://a.example/{KEY}", "authorization_token": KEY}]}, {}),
        ({"source": {"parameters": {"authentication": {"key": KEY}}}}, {"source": {"parameters": {}}}),
        (image(f"https://me:{KEY}@a.example/cat@2x.png?sig={KEY}"), image("https://a.example/cat@2x.png")),
    ],
)
def test_a_credential_is_left_out_wherever_it_is(sent, kept):
    assert json.loads(without_credentials(json.dumps(sent))) == kept


@pytest.mark.parametrize(
    "sent",
    [
        chat("Is https://a.example/?api_key=1 safe? \ud800", seed=2**70, prompt_cache_key="a"),
        {"stop_token_ids": [1], "chat_template_kwargs": {"eos_token": "a", "pad_token": "b"}},
        {"tools": [{"function": {"parameters": {"properties": {"password": {"type": "string"}}}}}]},
        {"messages": [{"content": [{"type": "tool_use", "input": {"key": "Enter", "url": "a://b?c"}}]}]},
        image("data:image/png;base64,AAAA"),
    ],
)
def test_what_the_model_reads_is_kept_whole(sent):
    assert json.loads(without_credentials(json.dumps(sent).encode())) == sent


@pytest.mark.parametrize(
    "text",
    [
        f'{{"api_key": "{KEY}", "cut',
        f'{{"api\\u005fkey": "{KEY}"}}',
        f'{{"metadata": {{"api_key": "{KEY}"}}, "metadata": {{}}}}',
        f'{{"api_key": "{KEY}", "deep": {"[" * 600}{"]" * 600}}}',
    ],
    ids=["broken", "escaped", "repeated", "deep"],
)
def test_odd_json_hides_no_credential(text):
    assert KEY not in without_credentials(text)


async def test_a_kept_request_reaches_the_ledger_without_its_key(start_lab, start_proxy, tmp_path):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab(), keep_content="all")
    record = await proxy.audit(chat(api_key=KEY))
    assert candidate.generations[0].json["api_key"] == KEY
    assert json.loads(record.content["request"]) == chat()
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.glob("ledger.db*"))


@pytest.fixture
def path(tmp_path):
    before = os.umask(0o022)
    yield tmp_path / "ledger.db"
    os.umask(before)


def modes_while_writing(path, named=None):
    """Those of the file, its -wal and its -shm."""
    with closing(Ledger(str(named or path))) as ledger:
        ledger.prepare()
        ledger.announce("any run", "pass")
        return [mode(path.with_name(path.name + ending)) for ending in ("", "-wal", "-shm")]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def existing(path, chosen=0o644):
    store(str(path), clean(1))
    path.chmod(chosen)


def test_a_new_ledger_is_private_before_anything_is_written(path):
    with closing(Ledger(str(path))) as ledger, ledger.database.reading():
        assert mode(path) == 0o600
    assert modes_while_writing(path) == [0o600] * 3


@pytest.mark.parametrize(
    ("before", "after"), [(0o644, 0o600), (0o640, 0o640), (0o660, 0o660), (0o664, 0o664)]
)
def test_writing_tightens_the_default_mode_and_leaves_a_chosen_one(path, before, after):
    existing(path, before)
    assert modes_while_writing(path) == [after] * 3


@pytest.mark.parametrize("chosen", [0o644, 0o444])
def test_reading_changes_no_mode(path, chosen):
    existing(path, chosen)
    assert (len(export(str(path)).splitlines()), mode(path)) == (1, chosen)


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_followed(path, exists):
    if exists:
        existing(path)
    link = path.with_name("link.db")
    link.symlink_to(path)
    assert modes_while_writing(path, named=link) == [0o600] * 3


@as_root
@pytest.mark.parametrize(("owner", "after"), [((-1, 4321), 0o640), ((4321, -1), 0o644)])
def test_another_group_keeps_reading_and_another_users_file_is_left(path, owner, after):
    existing(path)
    os.chown(path, *owner)
    assert modes_while_writing(path) == [after] * 3


async def test_a_database_that_is_no_ledger_keeps_its_mode(path, start_proxy, dead):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE other (a)")
    with pytest.raises(ConfigError, match="not a driftgate ledger"):
        await start_proxy(dead)
    assert mode(path) == 0o644
