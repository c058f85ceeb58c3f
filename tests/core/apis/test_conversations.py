import pytest

from driftgate.core.apis import conversations
from driftgate.core.apis.conversations import Conversations


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def chat(*texts, system="Be brief."):
    return {"messages": [{"role": "system", "content": system}, *turns(*texts)]}


def placed(*bodies):
    """For each request, its conversation's number in order of appearance, and its earlier steps."""
    known = Conversations()
    steps = [known.note(body) for body in bodies]
    names = list(dict.fromkeys(step.conversation for step in steps))
    return [(names.index(step.conversation), step.earlier) for step in steps]


def test_steps_are_linked_across_gaps_retries_and_other_traffic():
    long = chat(*"abcde")
    assert placed(chat("a"), chat("x"), long, long, chat(*"xyz")) == [(0, 0), (1, 0), (0, 1), (0, 2), (1, 1)]


@pytest.mark.parametrize(
    "bodies",
    [
        [chat("a"), chat("b")],
        [chat("example", "answer", "a"), chat("example", "answer", "b")],
        [chat("Summarise.", system="One text."), chat("Summarise.", "Done.", "More.", system="Another.")],
        [chat("Hi."), chat("Hi.")],
        [{"prompt": "Be brief. a"}, {"prompt": "Be brief. b c"}],
    ],
    ids=["system prompt", "examples", "question", "first turn", "completions"],
)
def test_requests_that_only_start_alike_are_not_linked(bodies):
    assert placed(*bodies) == [(0, 0), (1, 0)]


@pytest.mark.parametrize("prompts", [("<u>Hi<a>", "<u>Hi<a>Hello<u>Bye<a>"), ([1, 2], [1, 2, 3, 4])])
def test_a_completion_that_extends_an_earlier_prompt_is_its_next_step(prompts):
    assert placed(*({"prompt": each} for each in prompts)) == [(0, 0), (0, 1)]


def test_a_popular_opening_does_not_join_those_who_go_on_from_it():
    ann, bob = ("Hi.", "Hello.", "I am Ann."), ("Hi.", "Hello.", "I am Bob.")
    bodies = chat("Hi."), chat(*ann), chat(*bob), chat(*ann, "So?", "Bye."), chat(*bob, "So?", "Bye.")
    assert placed(*bodies) == [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1)]


def test_moved_cache_markers_and_other_shapes_of_the_same_turn_do_not_break_the_link():
    marked = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
    messages = [{"system": "Be brief.", "messages": turns(*each)} for each in ([marked], "abc")]
    responses = [{"instructions": "Be kind.", "input": each} for each in ("a", turns(*"abc"))]
    assert placed(*messages, *responses) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize(
    "messages", [None, 7, {"a": 1}, [None, 7, {"content": {"text": 1}}], ["\ud83d"], "\ud83d"]
)
def test_a_malformed_request_is_placed_too(messages):
    assert placed({"messages": messages}) == [(0, 0)]


def test_the_longest_silent_conversation_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(conversations, "REMEMBERED", 2)
    bodies = chat("a"), chat("x"), chat(*"abc"), chat("p"), chat(*"abcde"), chat(*"xyz")
    assert placed(*bodies)[-2:] == [(0, 2), (3, 0)]
