"""Both dialects on replies that the real engines gave."""

import json
from contextlib import nullcontext

import pytest

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Unauditable
from driftgate.engines import Identity
from driftgate.engines.llamacpp.engine import LlamaCpp
from driftgate.engines.vllm.engine import Vllm
from tests.support.paths import DATA

WIRE = DATA / "wire"
PARIS = [504, 3575, 282, 4649, 314, 7042, 30, 2]
PIECES = {216: b" ", 250: b"\xa0", 138: b"\xbd", 228: b"\x8a", 116: b"\xa6", 10813: b"\xf0\x9f"}
PIECES |= {18645: b"\xe4\xbd", 48392: b"\xe5\xa5", 4649: b" France", 314: b" is"}


def captured(name):
    lines = (line.removeprefix(b"data: ") for line in (WIRE / f"{name}.txt").read_bytes().splitlines())
    return [json.loads(line) for line in lines if line.startswith(b"{")]


class Tokeniser:
    """Stands in for llama.cpp's own routes, for a prompt of `length` tokens."""

    def __init__(self, length):
        self.length = length

    async def call(self, path, body=None):
        if path == "/v1/models":
            return {"data": [{"id": "smol", "meta": {"n_vocab": 49152}}]}
        if path == "/apply-template":
            return {"prompt": "rendered"}
        if body.get("with_pieces"):
            return {"tokens": [{"piece": list(PIECES.get(token, b"?"))} for token in body["content"]]}
        return {"tokens": [9] * self.length}

    def reading(self, what):
        return nullcontext()


def vllm():
    return Vllm(None, Identity("vllm", "", ("smol",)))


def llamacpp(prompt_tokens=37):
    return LlamaCpp(Tokeniser(prompt_tokens), Identity("llamacpp", "", ("smol",)))


def request(endpoint="chat", **body):
    return GenerationRequest(endpoint, body)


def without_ids_and_times(chunks):
    varying = ("id", "created", "timings", "usage")
    return [{key: key if key in varying else value for key, value in chunk.items()} for chunk in chunks]


@pytest.mark.parametrize(
    ("engine", "observed", "plain"),
    [
        (vllm, "vllm/chat_token_ids", "vllm/chat"),
        (vllm, "vllm/chat_token_ids_stream", "vllm/chat_stream"),
        (llamacpp, "llamacpp/chat_logprobs", "llamacpp/chat"),
        (llamacpp, "llamacpp/chat_logprobs_stream", "llamacpp/chat_stream"),
    ],
)
def test_hiding_leaves_what_the_engine_sends_when_not_asked(engine, observed, plain):
    hide = engine().dialect.observe(request(stream="stream" in plain)).hide
    shown = [chunk for chunk in captured(observed) if hide(chunk)]
    assert without_ids_and_times(shown) == without_ids_and_times(captured(plain))


def test_vllm_drops_only_the_empty_deltas_that_the_client_would_not_have_got():
    def kept(finish_reason=None, **body):
        return (
            vllm()
            .dialect.observe(request(**body))
            .hide({"choices": [{"delta": {}, "finish_reason": finish_reason}]})
        )

    assert [kept(), kept("stop"), kept(logprobs=True), kept(return_token_ids=True)] == [
        False,
        True,
        True,
        True,
    ]


@pytest.mark.parametrize("own", [{"logprobs": True}, {"top_logprobs": 3}, {"logprob_token_ids": [1]}])
def test_vllm_leaves_a_clients_logprob_settings_alone_even_invalid_ones(own):
    assert vllm().dialect.observe(request(**own)).fields == {"return_token_ids": True}


@pytest.mark.parametrize("name", ["chat_token_ids", "chat_token_ids_stream"])
async def test_vllm_reads_ids_and_rows(name):
    (choice,) = (await vllm().read(request(), captured(f"vllm/{name}"))).choices
    assert (len(choice.prompt_ids), choice.token_ids) == (37, PARIS)
    assert list(choice.rows[0]) == [504, 38634, 1653, 30904, 57]
    assert choice.rows[0][504] == pytest.approx(-0.184936, abs=1e-6)


async def test_vllm_reads_completions_interleaved_choices_and_stop_strings():
    async def ids(name, endpoint="chat"):
        return [
            each.token_ids
            for each in (await vllm().read(request(endpoint), captured(f"vllm/{name}"))).choices
        ]

    assert await ids("completions_token_prompt_stream", "completions") == [PARIS[:2]]
    assert await ids("stop_stream") == [PARIS[:5]]
    assert [len(each) for each in await ids("n2_stream")] == [3, 3]


async def test_vllm_rows_that_a_neighbours_probe_overwrote_are_missing():
    (choice,) = (await vllm().read(request(), captured("vllm/cobatch_plain"))).choices
    assert {len(row) for row in choice.rows} == {0, 5}
    assert not choice.non_finite


async def test_vllm_without_ids_is_skipped():
    with pytest.raises(Unauditable, match="did not report its token ids"):
        await vllm().read(request(), captured("vllm/json_schema"))


async def test_llamacpp_reads_ids_and_its_stream_lacks_only_the_end_token():
    (plain,) = (await llamacpp().read(request(), captured("llamacpp/chat_logprobs"))).choices
    (stream,) = (
        await llamacpp().read(request(stream=True), captured("llamacpp/chat_logprobs_stream"))
    ).choices
    assert (plain.token_ids, plain.certain) == (PARIS, 8)
    assert (stream.token_ids, stream.certain) == (PARIS[:-1], 7)


async def test_llamacpp_recovers_the_tokens_inside_characters():
    (choice,) = (await llamacpp(55).read(request(), captured("llamacpp/emoji"))).choices
    assert choice.token_ids == [10813, 116, 228, 10813, 116, 228, 216, 18645, 250, 48392, 138]
    assert choice.guessed_from == 0, "the reply was cut mid-character, so the count proves nothing"


async def test_llamacpp_cannot_convict_on_a_stream_that_lost_a_token_somewhere():
    chunks = captured("llamacpp/stop_partial_unmatched_stream")
    (choice,) = (await llamacpp().read(request(stream=True, stop=[" France was"]), chunks)).choices
    assert choice.certain == 0


async def test_llamacpp_places_a_held_back_token_by_the_running_count():
    chunks = captured("llamacpp/stop_partial_unmatched_stream")
    for chunk, count in zip(chunks[1:], [1, 2, 3, 5, 6, 7], strict=False):
        chunk["timings"] = {"prompt_n": 37, "predicted_n": count}
    (choice,) = (await llamacpp().read(request(stream=True, stop=[" France was"]), chunks)).choices
    assert (choice.token_ids, choice.certain) == (PARIS[:-1], 7)


async def test_llamacpp_is_skipped_if_the_prompt_cannot_be_reproduced():
    with pytest.raises(Unauditable, match="another length"):
        await llamacpp(36).read(request(), captured("llamacpp/chat_logprobs"))


async def test_llamacpp_drafted_tokens_say_nothing():
    chunks = captured("llamacpp/chat_logprobs")
    chunks[0]["choices"][0]["logprobs"]["content"][1] |= {"logprob": 0.0, "top_logprobs": []}
    (choice,) = (await llamacpp().read(request(), chunks)).choices
    assert choice.rows[1] == {}
