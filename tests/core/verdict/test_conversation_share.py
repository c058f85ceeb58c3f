"""No one conversation decides a verdict, unless its violations are gross."""

from itertools import islice

from bench import verdict_rates as simulation
from driftgate.core.verdict import Situation, Tally, statement
from driftgate.core.verdict.fold import Fold


def steps(chance, length, findings=simulation.PLAIN):
    return simulation.in_conversations(simulation.traffic(0, lambda _: chance, findings), length)


def test_one_odd_conversation_does_not_fail_a_build_and_holds_its_pass_back():
    assert not any(map(simulation.odd_conversation_fails, range(3)))
    tally = Tally(simulation.POLICY)
    assert simulation.audits_to("fail", steps(1, 200), 200, tally) is None
    assert simulation.audits_to("pass", simulation.traffic(0, lambda _: 0), 2000, tally) is None


def test_three_odd_conversations_fail_a_build_and_so_does_one_that_is_gross():
    assert simulation.audits_to("fail", steps(1, 200), 1000) == 401
    assert simulation.audits_to("fail", steps(1, 200, simulation.GROSS), 200) == 2


def test_the_clean_steps_of_a_conversation_that_violated_do_not_hide_a_broken_build():
    assert simulation.audits_to("fail", steps(0.5, 200), 1000) is not None


def test_one_clean_conversation_passes_nothing_and_the_verdict_says_why():
    tally = Tally(simulation.POLICY)
    assert simulation.audits_to("pass", steps(0, 1000), 1000, tally) is None
    assert tally.evidence == 12
    assert "988 steps of long conversations" in statement(tally, Situation(0))["reasons"][0]["message"]


def test_short_conversations_count_in_full_and_long_ones_up_to_their_share():
    assert simulation.audits_to_pass_in_conversations(10) == 259
    assert simulation.audits_to_pass_in_conversations(200) == 21 * 200 + 7


def test_a_checkpoint_remembers_what_each_conversation_has_given():
    for chance, counts in ((0, (12, 0)), (1, (60, 1))):
        fold, records = Fold(simulation.POLICY), steps(chance, 60)
        for _ in range(2):
            for record in islice(records, 30):
                fold.add(record)
            fold = Fold.resumed(simulation.POLICY, fold.checkpoint())
        assert (fold.tally.evidence, fold.tally.fail.slices["all"].violations) == counts
