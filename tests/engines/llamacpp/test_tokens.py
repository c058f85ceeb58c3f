"""Whatever llama.cpp leaves out, a token that is called certain was really served."""

import codecs

from hypothesis import example, given, settings
from hypothesis import strategies as st

from driftgate.engines.llamacpp.tokens import Entry, Vocabulary, may_have_gaps, recover

FOX = "🦊".encode()
PIECES = [
    b"a",
    b" ",
    b" a",
    FOX[:1],
    FOX[1:2],
    FOX[2:3],
    FOX[3:],
    FOX[:2],
    FOX[1:3],
    b" " + FOX[:2],
    FOX,
    b"<t>",
]
VOCABULARY = Vocabulary(PIECES)
SILENT = PIECES.index(b"<t>")
WORDS = [[0], [1], [2], [10], [SILENT], [7, 5, 6], [3, 8, 6], [3, 4, 5, 6], [9, 5, 6]]


def as_llamacpp_reports(tokens, streamed):
    """No entry for a token that ends mid-character, nor, in a stream, for one that a parser swallows."""
    entries, unsent = [], b""
    for at, token in enumerate(tokens):
        unsent += PIECES[token]
        if codecs.utf_8_decode(unsent)[1] == len(unsent):
            if not (streamed and token == SILENT):
                entries.append(Entry(token, unsent, {token: -1.0}, position=at if streamed else None))
            unsent = b""
    return entries


def recovered(tokens, streamed):
    entries = as_llamacpp_reports(tokens, streamed)
    return recover(0, [1], entries, len(tokens), VOCABULARY if may_have_gaps(entries, len(tokens)) else None)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=6), st.integers(0, 3), st.booleans())
@example([[SILENT], [7, 5, 6]], 0, True)
def test_certain_tokens_are_a_prefix_of_the_true_ones(words, cut, streamed):
    tokens = [token for word in words for token in word]
    tokens = tokens[: max(0, len(tokens) - cut)]
    served = recovered(tokens, streamed)
    assert served.token_ids[: served.certain] == tokens[: served.certain]


def test_a_gap_with_one_spelling_and_a_matching_count_is_certain():
    for streamed in (True, False):
        served = recovered([0, 9, 5, 6, 2], streamed)
        assert (served.token_ids, served.guessed_from) == ([0, 9, 5, 6, 2], None)
        assert [bool(row) for row in served.rows] == [True, False, False, True, True]


def test_a_gap_with_two_spellings_is_a_guess():
    assert recovered([0, 7, 5, 6], streamed=True).guessed_from == 1
