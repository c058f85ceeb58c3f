"""However a reply's bytes are cut into reads, the same events and the same reply come of them."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from bench.fuzz.replies import REQUESTS
from bench.fuzz.sse import as_the_sdk_reads, check_reads
from driftgate.core.evidence import AuditError, Delivered
from driftgate.core.wire.jsontext import parse_object
from driftgate.core.wire.reply import FirstEvent, delivered, parts_by_choice
from driftgate.core.wire.sse import EventSplitter

ENDS = st.sampled_from([b"\n", b"\r\n", b"\r"])
TEXT = st.text(st.sampled_from('a "\\\n\r\x0b\x85\u2028é語🙂'), max_size=4)
FIELDS = st.sampled_from([b"data", b"data:", b"data: ", b"event", b"event:", b"event: ", b"id: ", b":", b" "])
LINES = st.just(b"") | st.builds(bytes.__add__, FIELDS, st.just(b"") | TEXT.map(str.encode))
PIECES = st.lists(TEXT, min_size=1, max_size=5)


def cut(data, stream):
    cuts = data.draw(st.just(range(len(stream))) | st.lists(st.integers(0, len(stream))))
    return [stream[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(stream)])]


def framed(data, payloads):
    end = data.draw(ENDS)
    opening = data.draw(st.sampled_from([b"data: ", b"data:", b": ping\n\ndata: ", b"event: e\ndata: "]))
    indent = data.draw(st.sampled_from([None, 1]))
    texts = (json.dumps(each, ensure_ascii=False, indent=indent).encode() for each in payloads)
    return b"".join(opening + text.replace(b"\n", b"\ndata:") + b"\n\n" for text in texts).replace(b"\n", end)


def read(api, reads):
    splitter = EventSplitter()
    payloads = [parse_object(event.data) for each in reads for event in splitter.feed(each) if event.data]
    return delivered(parts_by_choice(REQUESTS[api].as_chunks(payloads)))


def chunk(index, delta, finish_reason=None):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}


def chat_events(pieces):
    return [*(chunk(0, {"content": each}) for each in pieces), chunk(0, {}, "stop")]


def responses_events(pieces):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "".join(pieces)}]}]
    deltas = [{"type": "response.output_text.delta", "delta": each} for each in pieces]
    return [*deltas, {"type": "response.completed", "response": {"status": "completed", "output": output}}]


def messages_events(pieces):
    deltas = [{"type": "content_block_delta", "delta": {"text": each}} for each in pieces]
    return [*deltas, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]


EVENTS = {"chat": chat_events, "responses": responses_events, "messages": messages_events}


@given(st.lists(st.builds(bytes.__add__, LINES, ENDS), min_size=3), ENDS, st.data())
def test_any_lines_are_read_and_edited_as_the_sdk_reads_them(lines, end, data):
    check_reads(cut(data, b"".join(lines) + end * 2))


@given(st.lists(st.sampled_from([b"\r", b"\n", b"data:"]) | st.binary(max_size=3)), st.data())
def test_no_byte_is_lost_even_if_it_is_not_text(pieces, data):
    check_reads(cut(data, b"".join(pieces)))


@given(st.sampled_from([200, 400, 422, 503]), st.data())
def test_only_the_first_event_says_how_a_stream_opens(status, data):
    first = chunk(0, {}) if status == 200 else {"error": {"code": status}}
    opening = FirstEvent()
    told = [opening.feed(each) for each in cut(data, framed(data, [first, {"error": {"code": 418}}]))]
    assert set(told) - {None} == {status}


@pytest.mark.parametrize("api", EVENTS)
@given(PIECES, st.data())
def test_any_split_delivers_the_text_that_was_sent(api, pieces, data):
    reads = cut(data, framed(data, EVENTS[api](pieces)))
    assert read(api, reads) == {0: Delivered("".join(pieces), "", (), "stop")}


@pytest.mark.parametrize("api", EVENTS)
@given(PIECES, st.data())
def test_a_stream_that_is_cut_off_is_never_a_reply(api, pieces, data):
    stream = framed(data, EVENTS[api](pieces)).rstrip()
    with pytest.raises(AuditError):
        read(api, cut(data, stream[: data.draw(st.integers(0, len(stream)))]))


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), TEXT), max_size=6), st.data())
def test_interleaved_choices_and_calls_add_up_as_in_the_sdk(steps, data):
    def call(**function):
        return {"tool_calls": [{"index": 0, "type": "function", "function": function}]}

    chunks = [chunk(index, {"role": "assistant", **call(name="f", arguments="")}) for index in (0, 1)]
    chunks += [chunk(at, call(arguments=text) if calls else {"content": text}) for at, calls, text in steps]
    stream = framed(data, chunks + [chunk(index, {}, "tool_calls") for index in (1, 0)])
    sdk = ChatCompletionStreamState()
    for _, text in as_the_sdk_reads(stream):
        sdk.handle_chunk(ChatCompletionChunk.model_validate_json(text))
    assert read("chat", cut(data, stream)) == {
        each.index: Delivered(
            each.message.content or "",
            "",
            tuple((call.function.name, call.function.arguments) for call in each.message.tool_calls),
            each.finish_reason,
        )
        for each in sdk.current_completion_snapshot.choices
    }
