from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driftgate.core.wire.sse import Event, EventSplitter

TEXT = st.text(st.characters(exclude_characters="\r\n", codec="utf-8"), min_size=1).map(str.encode)
STYLE = st.tuples(st.sampled_from([b"data: ", b": note\ndata: "]), st.sampled_from([b"\n", b"\r\n", b"\r"]))


@given(st.lists(st.tuples(TEXT, STYLE)), st.lists(st.integers(0, 200)))
def test_any_split_gives_the_same_data_and_loses_no_byte(messages, cuts):
    stream = b"".join(name + data + end * 2 for data, (name, end) in messages)
    edges = [0, *sorted(cuts), len(stream) + 200]
    splitter = EventSplitter()
    found = [event for start, stop in pairwise(edges) for event in splitter.feed(stream[start:stop])]
    assert [event.data for event in found if event.data] == [data for data, _ in messages]
    assert b"".join(event.raw for event in found) + splitter.rest == stream


def test_data_lines_are_joined_and_comments_have_none():
    assert Event(b"data:{\r\ndata: }\r\n\r\n").data == b"{\n}"
    assert Event(b": ping\n\n").data is None


def test_new_data_keeps_the_other_fields_and_the_style():
    assert Event(b"id: 7\r\ndata:{\r\ndata:}\r\n\r\n").with_data(b"[]") == b"id: 7\r\ndata:[]\r\n\r\n"


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        (b"id: 1\nevent: message_stop\ndata: {}\n\n", "message_stop"),
        (b": ping\ndata: {}\nevent:message_stop\n\n", "message_stop"),
        (b"event: message_stop\nevent: ping\n\n", "ping"),
        (b"event: message_stop-not\n\n", "message_stop-not"),
        (b" event: message_stop\n\n", None),
        (b"data: event: message_stop\n\n", None),
    ],
)
def test_the_name_is_the_last_event_field_wherever_it_stands(raw, name):
    assert Event(raw).name == name


def test_a_data_line_needs_no_colon():
    event = Event(b"data: a\ndata\ndata: b\n\n")
    assert event.data == b"a\n\nb"
    assert event.with_data(b"{}") == b"data: {}\n\n"


def test_new_data_keeps_the_end_of_an_event_whose_line_endings_are_mixed():
    assert Event(b"data: {\rdata: }\n\n").with_data(b"[]") == b"data: []\n\n"
