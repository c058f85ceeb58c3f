"""Claude Code through the proxy: in an empty folder, with telemetry off and no tool but Read."""

import subprocess
from collections import Counter

import pytest

from tests.real.process import SERVED_NAME, installed, run
from tests.support.process import eventually, serve

pytestmark = pytest.mark.vllm

PACKAGE, VERSION = "@anthropic-ai/claude-code-linux-x64", "2.1.358"
TASKS = "Say what a linked list is.", "Read notes.txt, and summarise it.", "Suggest a name for a test file."


def agent():
    def install(folder):
        run(["npm", "install", "--ignore-scripts", "--prefix", folder, f"{PACKAGE}@{VERSION}"])

    return installed(f"claude-code-{VERSION}", install) / "node_modules" / PACKAGE / "claude"


def test_a_coding_agents_own_requests_are_audited(tmp_path, vllm_agent, vllm_agent_reference):
    (home := tmp_path / "home").mkdir()
    (empty := tmp_path / "empty").mkdir()
    flags = "--reference-timeout", "600", "--preflight", "off"
    with serve(tmp_path, vllm_agent, vllm_agent_reference, *flags) as proxy:
        variables = {
            "HOME": str(home),
            "ANTHROPIC_BASE_URL": proxy.url,
            "ANTHROPIC_API_KEY": "unused",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": SERVED_NAME,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "48",
        }
        for at, task in enumerate(TASKS):
            command = [
                agent(),
                "--print",
                task,
                "--model",
                SERVED_NAME,
                "--tools",
                "Read",
                "--max-turns",
                "2",
            ]
            said = subprocess.run(
                [*command, *["--continue"] * bool(at)],
                cwd=empty, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                timeout=900,
            )  # fmt: skip
            print(said.stdout[:200], said.stderr[:200])
        eventually(lambda: not proxy.verdict()["queue"]["bytes"], 900)
        records = proxy.records(len(TASKS))
    for each in records:
        print(
            each.outcome,
            each.detail,
            each.traits.prompt_tokens,
            each.traits.reply_tokens,
            each.traits.options,
        )
    outcomes = Counter(each.outcome for each in records)
    assert (outcomes["violation"], outcomes["clean"] >= 0.9 * len(records)) == (0, True)
