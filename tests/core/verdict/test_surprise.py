"""How replies that only `surprise` judged add up."""

from driftgate.core.evidence import ChoiceResult
from driftgate.core.verdict import Fold
from tests.support.verdicts import DEFAULT, codes, many, record, verdict


def reply(excess, tokens=100, certain=True, api="messages", unlisted=0, traits=None, **fields):
    """Its tokens' excess has a variance of 1."""
    sums = {"positions": tokens, "excess": excess * tokens, "squares": tokens * (1 + excess**2)}
    measures = sums | {f"certain_{name}": value * certain for name, value in sums.items()}
    measures |= {"unlisted": unlisted, "unlisted_at_most": 2}
    made = record(traits={"endpoint": api} | (traits or {}), **fields)
    made.prompt_fingerprint = made.prompt_fingerprint or made.fingerprint
    made.choices = [ChoiceResult(0, tokens, tokens, "scoring", {"surprise": measures}, {})]
    return made


def replies(count, excess, **fields):
    return [reply(excess, **fields) for _ in range(count)]


def test_replies_support_a_pass_only_once_their_excess_is_shown_to_be_small():
    assert verdict(replies(259, 0.005))["verdict"] == "pass"
    stated = verdict(replies(259, 0.005, tokens=5))
    assert codes(stated) == ("undecided", ["surprise_unproven"])
    assert "more tokens" in stated["reasons"][0]["message"]


def test_a_few_unproven_replies_do_not_hold_back_a_pass_that_does_not_need_them():
    assert verdict(many(259) + replies(3, 0))["verdict"] == "pass"
    assert verdict(many(257) + replies(3, 0))["verdict"] == "undecided"


def test_an_excess_on_either_side_or_too_many_unlisted_tokens_fail_a_run():
    for made, words in (
        (replies(100, 0.1), "more surprising"),
        (replies(100, -0.1), "less surprising"),
        (replies(100, 0, unlisted=8), "outside the reference's likeliest"),
    ):
        stated = verdict(made)
        assert (codes(stated), words in stated["reasons"][0]["message"]) == (("fail", ["surprise"]), True)


def test_sound_replies_of_another_api_do_not_hide_a_broken_one():
    made = [each for _ in range(100) for each in (reply(0.1), *replies(9, 0, api="responses"))]
    assert "Messages" in verdict(made)["reasons"][0]["message"]


def test_guessed_tokens_hold_a_pass_back_and_never_fail_a_run():
    assert codes(verdict(replies(400, 0.5, certain=False))) == ("undecided", ["surprise_unproven"])


def test_no_one_prompt_conversation_or_seed_fails_a_run():
    for alike in (
        {"prompt_fingerprint": "p"},
        {"conversation": "c", "earlier_steps": 1},
        {"seed_fingerprint": "s"},
    ):
        assert verdict(replies(200, 1, **alike))["verdict"] == "undecided"


def test_a_fault_after_a_long_sound_stretch_soon_withdraws_the_pass():
    assert verdict(replies(2000, 0) + replies(60, 0.1))["verdict"] == "undecided"


def test_controls_can_fail_a_run_and_add_nothing_to_a_pass():
    control = {"drawn": ("control",)}
    assert verdict(replies(100, 0.1, traits=control))["reasons"][0]["slice"] == "control"
    assert verdict(replies(300, 0, traits=control))["evidence"]["replies"] == 0


def test_a_checkpoint_keeps_the_bets():
    fold = Fold(DEFAULT)
    for each in replies(100, 0.1):
        fold.add(each)
        fold = Fold.resumed(DEFAULT, fold.checkpoint())
    assert fold.tally.surprise["messages"].shown == "higher"
