"""The splitter and `FirstEvent`, against the OpenAI SDK's decoder. The first byte sizes the reads."""

from openai._streaming import SSEDecoder

from driftgate.core.wire.reply import FirstEvent
from driftgate.core.wire.sse import EventSplitter

Seen = list[tuple[str | None, str]]


def seeds() -> list[bytes]:
    stream = b': ping\n\nid: 1\nevent: a.b\ndata: {"error":\ndata:{"code":400}}\n\ndata: [DONE]\n\n'
    return [b"\x02" + stream.replace(b"\n", end) for end in (b"\n", b"\r\n", b"\r")]


def as_the_sdk_reads(stream: bytes) -> Seen:
    """The name and data of each event that has data."""
    return [(each.event or None, each.data) for each in SSEDecoder().iter_bytes(iter([stream])) if each.data]


def check(data: bytes) -> None:
    size, stream = 1 + sum(data[:1]), data[1:]
    check_reads([stream[at : at + size] for at in range(0, len(stream), size)])


def check_reads(reads: list[bytes]) -> None:
    stream, splitter, opening = b"".join(reads), EventSplitter(), FirstEvent()
    events = [event for read in reads for event in splitter.feed(read)]
    assert b"".join(event.raw for event in events) + splitter.rest == stream

    whole = EventSplitter().feed(stream)
    seen = [(each.name, each.data) for each in events if each.data]
    assert seen == [(each.name, each.data) for each in whole if each.data]
    for read in reads:
        opening.feed(read)
    assert opening.status == FirstEvent().feed(stream)

    if stream.decode(errors="ignore").encode() == stream:  # the SDK refuses anything else
        assert [(name, data.decode()) for name, data in seen] == as_the_sdk_reads(stream)
        edited = b"".join(each.with_data(b"{}") if each.data else each.raw for each in events)
        assert as_the_sdk_reads(edited) == [(name, "{}") for name, _ in seen]
