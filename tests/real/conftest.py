"""URLs of real servers, each started when a test first asks for it and kept for the whole run.

To use a server that is already running, set DRIFTGATE_TEST_<FIXTURE NAME IN CAPITALS> to its URL,
without `/v1`.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager

import pytest

from tests.real.llamacpp_server import llamacpp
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


@pytest.fixture(scope="session")
def vllm_f32(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("float32"))


@pytest.fixture(scope="session")
def vllm_bf16(request: pytest.FixtureRequest) -> Iterator[str]:
    yield from _url(request, vllm("bfloat16"))


@pytest.fixture(scope="session")
def vllm_penalised(request: pytest.FixtureRequest) -> Iterator[str]:
    options = (
        *("--override-generation-config", '{"presence_penalty": 1.5, "frequency_penalty": 0.3}'),
        *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}'),
        "--enable-scale-out",
    )
    yield from _url(request, vllm("float32", *options))
