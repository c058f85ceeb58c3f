"""URLs of real servers, each started when a test first asks for it and kept for the whole run.

To use a server that is already running, set DRIFTGATE_TEST_<FIXTURE NAME IN CAPITALS> to its URL,
without `/v1`.
"""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager

import pytest

from tests.real.agent_mix import TEMPLATE
from tests.real.gguf_model import GRANITE, SMOL, VISION, checkpoint
from tests.real.llamacpp_server import llamacpp
from tests.real.long_chats import CONTEXT
from tests.real.ollama_server import OWN_TEMPLATE, ollama
from tests.real.vllm_server import vllm


def _url(request: pytest.FixtureRequest, server: AbstractContextManager[str]) -> Iterator[str]:
    if running := os.environ.get(f"DRIFTGATE_TEST_{request.fixturename}".upper()):
        yield running.rstrip("/")
    else:
        with server as url:
            yield url


@pytest.fixture(scope="session")
def llamacpp_f32(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, llamacpp("F32"))


@pytest.fixture(scope="session")
def llamacpp_f32_twin(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, llamacpp("F32"))


@pytest.fixture(scope="session")
def llamacpp_q8(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, llamacpp("Q8_0"))


@pytest.fixture(scope="session")
def llamacpp_q4(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, llamacpp("Q4_K_M"))


@pytest.fixture(scope="module")
def ollama_f32(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, ollama("F32", OWN_TEMPLATE))


@pytest.fixture(scope="session")
def vllm_f32(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("float32"))


@pytest.fixture(scope="session")
def vllm_bf16(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("bfloat16"))


@pytest.fixture
def vllm_long(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("float32", *_LONG, "--enable-scale-out"))


@pytest.fixture(scope="session")
def vllm_penalised(request: pytest.FixtureRequest) -> Iterator[str]:
    options = (
        *("--override-generation-config", '{"presence_penalty": 1.5, "frequency_penalty": 0.3}'),
        *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}'),
        "--enable-scale-out",
    )
    yield from _url(request, vllm("float32", *options))


_LONG = "--max-model-len", str(CONTEXT)
_SMALL_IMAGES = "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}'


@pytest.fixture(scope="module")
def vllm_vision(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("float32", *_SMALL_IMAGES, model=VISION))


@pytest.fixture(scope="module")
def vllm_vision_bf16(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("bfloat16", *_SMALL_IMAGES, model=VISION))


def _with_parser(name: str, *options: str, model: str = SMOL) -> AbstractContextManager[str]:
    return vllm("float32", "--enable-auto-tool-choice", "--tool-call-parser", name, *options, model=model)


@pytest.fixture(scope="module")
def vllm_hermes(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, _with_parser("hermes", "--enable-scale-out"))


@pytest.fixture(scope="module")
def vllm_hermes_twin(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, _with_parser("hermes"))


@pytest.fixture(scope="module")
def vllm_pythonic(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, _with_parser("pythonic", "--enable-scale-out"))


@pytest.fixture
def vllm_qwen3_coder(request: pytest.FixtureRequest) -> Iterator[str]:
    thinking = "--reasoning-parser", "qwen3", "--structured-outputs-config", '{"enable_in_reasoning": true}'
    yield from _url(request, _with_parser("qwen3_coder", "--enable-scale-out", *thinking))


@pytest.fixture
def vllm_granite(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, _with_parser("granite", "--enable-scale-out", model=GRANITE))


@pytest.fixture(scope="module")
def vllm_granite_twin(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, _with_parser("granite", "--enable-scale-out", model=GRANITE))


@pytest.fixture(scope="module")
def agent_template(tmp_path_factory: pytest.TempPathFactory) -> str:
    (path := tmp_path_factory.mktemp("agent") / "template.jinja").write_text(TEMPLATE)
    return str(path)


@pytest.fixture
def vllm_agent(request: pytest.FixtureRequest, agent_template: str) -> Iterator[str]:
    yield from _url(
        request, _with_parser("hermes", "--chat-template", agent_template, *_LONG, "--dtype", "bfloat16")
    )


@pytest.fixture
def vllm_agent_reference(request: pytest.FixtureRequest, agent_template: str) -> Iterator[str]:
    yield from _url(
        request, _with_parser("hermes", "--chat-template", agent_template, *_LONG, "--enable-scale-out")
    )


@pytest.fixture
def llamacpp_agent(request: pytest.FixtureRequest, agent_template: str) -> Iterator[str]:
    yield from _url(request, llamacpp("F32", "--chat-template-file", agent_template))


@pytest.fixture
def llamacpp_agent_reference(request: pytest.FixtureRequest, agent_template: str) -> Iterator[str]:
    yield from _url(request, llamacpp("F32", "--chat-template-file", agent_template))


_CALLS_AND_THOUGHTS = """}}
{%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{%- endif %}
{{- message['content'] or '' }}
{%- if message.tool_calls %}{{- '<tool_call>[' }}{%- for call in message.tool_calls %}
{{- '{"arguments": ' + call.function.arguments | tojson + ', "name": "' + call.function.name + '"}' }}
{{- '' if loop.last else ', ' }}{%- endfor %}{{- ']' }}{%- endif %}
{{- '<|end_of_text|>"""


@pytest.fixture(scope="module")
def granite_flags(tmp_path_factory: pytest.TempPathFactory) -> tuple[str, str]:
    """llama.cpp derives its parser from how the template writes calls, and the model's own writes none."""
    own = json.loads((checkpoint(GRANITE) / "tokenizer_config.json").read_text())["chat_template"]
    template = tmp_path_factory.mktemp("granite") / "template.jinja"
    template.write_text(own.replace("+ message['content'] + '<|end_of_text|>", _CALLS_AND_THOUGHTS))
    return "--chat-template-file", str(template)


@pytest.fixture(scope="module")
def llamacpp_granite(request: pytest.FixtureRequest, granite_flags: tuple[str, str]) -> Iterator[str]:
    yield from _url(request, llamacpp("Q8_0", *granite_flags, model=GRANITE))


@pytest.fixture(scope="module")
def llamacpp_granite_twin(request: pytest.FixtureRequest, granite_flags: tuple[str, str]) -> Iterator[str]:
    yield from _url(request, llamacpp("Q8_0", *granite_flags, model=GRANITE))
