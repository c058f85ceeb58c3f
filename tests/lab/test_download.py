"""Fetching SmolLM2 with the real hub client, from a mirror on loopback that has no listing."""

import asyncio
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from driftgate.lab.smollm2 import FILES, REPOSITORY


@pytest.fixture
def files():
    return set(FILES)


@pytest.fixture
async def download(aiohttp_server, tmp_path, files):
    async def serve(request):
        name = request.match_info["name"]
        if name not in files:
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound"})
        digest = hashlib.sha256(name.encode()).hexdigest()
        return web.Response(text=name, headers={"ETag": f'"{digest}"', "X-Repo-Commit": "a" * 40})

    app = web.Application()
    app.router.add_get(f"/{REPOSITORY}/resolve/{{revision}}/{{name}}", serve)
    mirror = await aiohttp_server(app)
    # The client reads its settings on import, so it gets a process of its own.
    command = [sys.executable, "-c", "from driftgate.lab import download; print(download())"]
    env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": str(mirror.make_url("")), "HF_HOME": str(tmp_path)}
    return lambda: asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True)


async def test_the_files_are_fetched_by_name_and_only_once(download, files):
    first = await download()
    assert first.returncode == 0, first.stderr
    assert [(Path(first.stdout.strip()) / name).read_text() for name in FILES] == list(FILES)
    files.clear()
    assert (await download()).stdout == first.stdout


async def test_a_missing_file_is_an_error_that_names_it(download, files):
    files.remove("model.safetensors")
    result = await download()
    assert result.returncode == 1
    assert f"LabError: could not download {REPOSITORY}" in result.stderr
    assert "model.safetensors" in result.stderr.rpartition("LabError:")[2]
