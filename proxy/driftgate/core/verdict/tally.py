"""Counts each record toward the verdict. A doubtful audit counts against a pass, and never toward a fail."""

from collections import Counter, OrderedDict
from dataclasses import replace

from driftgate.core.checks.surprise import CHECK as SURPRISE
from driftgate.core.evidence import BASELINE, CANDIDATE_FAILURES, CONTROL, DRILL, OUTCOMES, Record
from driftgate.core.policy import CHECK_NAMES, Policy
from driftgate.core.policy.traffic import REPLICA
from driftgate.core.verdict.bets import WrongSampler, fewest_to_pass, wealth_under_budget
from driftgate.core.verdict.culprits import Culprits
from driftgate.core.verdict.fail_tests import TESTS, FailTests
from driftgate.core.verdict.kinds import SampledRequest, kinds_of
from driftgate.core.verdict.passing import ArrivalOrder, Contribution, PassEvidence
from driftgate.core.verdict.slices import REPEATED, SCOPES, slices_of
from driftgate.core.verdict.surprise import GROUPS, MAX_GAIN, Surprise

SHARED = "shared"

REMEMBERED = 200_000
"""How many fingerprints are remembered, to recognise a repeated reply or prompt."""

REPEAT_SPACING = 250
"""A repeated clean reply updates `Tally.last_clean` at most once in this many sampled requests."""

NEAR_FAIL_ODDS = 10
"""Once a surprise test's odds of a fail reach this, each reply that `surprise` judges gets a cold probe."""

CONVERSATION_SHARE = 0.05
"""The most of a pass's evidence that one conversation may give, since its steps are alike."""


class Fingerprints(OrderedDict[str | None, int]):
    """The latest fingerprints, each with a number. Usually that is `Tally._sampled` when it was noted."""

    def note(self, key: str | None, at: int) -> None:
        if key is not None:
            self[key] = at
            if len(self) > REMEMBERED:
                self.popitem(last=False)


class Tally:
    """The counts and tests that decide a verdict. Checkpoints store its attributes by name: see `fold.py`."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.outcomes: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        self.unaudited: Counter[str] = Counter()
        self.applied: Counter[str] = Counter()
        """For each check, how many choices it applied to."""
        self.repeats = 0
        self.steps_over_share = 0
        """Clean replies not counted for a pass, since their conversation had reached `CONVERSATION_SHARE`."""
        self.fail = FailTests(policy)
        logged = any(policy.action(check) == "log" for check in CHECK_NAMES)
        self.enforced = FailTests(policy) if logged else self.fail
        """Like `fail`, but without the checks whose action is `log`. These tests trip the breaker."""
        self.culprits = {scope: Culprits(policy, prefix) for scope, prefix in SCOPES.items()}
        """The replicas, and the models, on which a failure of `enforced` rests."""
        self.as_audited = PassEvidence(policy.verdict)
        """The evidence from every finished audit, so that a bad one can withdraw a pass at once."""
        self.as_arrived = PassEvidence(policy.verdict)
        """The evidence from the audits that `order` has released. A pass needs this and `as_audited`."""
        self.order = ArrivalOrder()
        self.neutral: Counter[str] = Counter()
        self.shared: Counter[str] = Counter()
        """Replies with a fault that the reference has too, by the kind of fault."""
        self.controls: Counter[str] = Counter()
        """How many controls (untouched requests) were `judged`, `failed` by the candidate, or `unjudged`."""
        self.unverified: Counter[str] = Counter()
        """Clean audits with a stage that could not be verified, by API and stage, such as "chat prompt"."""
        self.tokens_scored = (0, 0)
        """In the clean audits: the tokens that the reference scored, and all their tokens."""
        self.since_gross: int | None = None
        """Distinct clean replies since the last gross violation. None if there has been none."""
        self.last_clean: float | None = None
        self.waived: tuple[str, ...] = ()
        self.scoring_fault: str | None = None
        self.cache_fault: str | None = None
        self.sampler = WrongSampler(TESTS / policy.verdict.alpha)
        tolerance, alpha = policy.limits(SURPRISE).max_excess_nats, policy.verdict.alpha
        self.surprise = {group: Surprise(tolerance, TESTS / alpha, 1 / alpha) for group in GROUPS}
        self._surprise_gains = Fingerprints()
        """For each prompt or conversation, the thousandths of a nat that it has added toward a fail."""
        self.baseline: dict[str, str] = {}
        """Each baseline prompt's latest result: `clean`, `violation`, `unjudged`, `left_out`, or
        `same_prompt` if it was clean but no logprobs were compared."""
        self.baseline_rounds = 0
        self.since_contradiction: int | None = None
        """For a candidate that is its own reference: the clean audits since its scoring or its cache was last
        distrusted. None if neither ever was."""
        self.audited_itself = self.drilled = False
        self.levels: set[str] = set()
        self.first_token_kl = [0.0, 0.0]
        """Two sums over the violations, for the diagnosis: KL at the first token, and mean KL."""
        self._seeds = Fingerprints()
        self._sampled = 0
        self._replies = Fingerprints()
        self._violating_replies = Fingerprints()
        self._violating_prompts = Fingerprints()
        """The prompts, and the conversations, that have added a violation toward a fail."""
        self._later_steps = Fingerprints()
        """For each conversation, how many clean steps after its first count toward a pass."""

    def add(self, record: Record) -> None:
        outcome, control = record.outcome, CONTROL in record.traits.drawn
        self._sampled += 1
        self.outcomes[outcome] += 1
        self.audited_itself |= record.by_itself
        self.drilled |= DRILL in record.traits.drawn
        if outcome in ("skipped", "error") and record.reason and not control:
            self.unaudited[record.reason] += 1
        contribution = None
        if any(finding.shared for finding in record.findings):
            record = self._without_shared(record)
        if self.enforced.failed and BASELINE not in record.traits.drawn:
            record = self._with_repeats_by_replica(record)
        if BASELINE in record.traits.drawn:
            self._add_baseline(record)
        elif not record.build_changed:
            contribution = self._add_control(record) if control else self._add_sampled(record)
        if contribution:
            self.as_audited.add(contribution)
        for due in self.order.add(record, contribution):
            self.as_arrived.add(due)

    @property
    def evidence(self) -> int:
        """How many distinct replies count in the test for a pass."""
        return self.as_audited.replies.audits

    @property
    def against(self) -> int:
        """How many of those distinct replies are violations, or were flagged and never cleared."""
        return self.as_audited.replies.against

    def proves_budget(self) -> bool:
        return self.as_audited.proves_budget() and self.as_arrived.proves_budget()

    @property
    def wealth(self) -> tuple[float, float]:
        """The wealth of the best bet on fail (wins at TESTS / alpha) and the bet on pass (at 1 / alpha)."""
        against = max(
            self.fail.wealth, self.sampler.wealth, *(test.wealth for test in self.surprise.values())
        )
        rates, budget = (self.as_arrived.replies, self.as_arrived.requests), self.policy.verdict.budget
        return against, min(wealth_under_budget(each.audits, each.against, budget) for each in rates)

    @property
    def near_surprise_fail(self) -> bool:
        return any(test.odds >= NEAR_FAIL_ODDS and not test.shown for test in self.surprise.values())

    def _without_shared(self, record: Record) -> Record:
        """A fault that the reference has too counts neither toward a fail nor against a pass."""
        self.shared.update(
            {each.measure.removeprefix("count of ") for each in record.findings if each.shared}
        )
        if own := [each for each in record.findings if not each.shared]:
            return replace(record, findings=own)
        return replace(record, outcome="skipped", reason=SHARED, neutral=True, findings=[])

    def _with_repeats_by_replica(self, record: Record) -> Record:
        """In a fleet, prefix the fingerprints with the replica, so repeats are counted within each replica.

        Once a fleet has failed, the question is which replicas are wrong. A prompt that has counted against
        one replica must then be able to count against the others.
        """
        own = f"{REPLICA}{record.traits.replica}"
        if not any(name.startswith(REPLICA) and name != own for name in self.fail.slices):
            return record
        reply, prompt, conversation = (
            key and f"{record.traits.replica} {key}"
            for key in (record.fingerprint, record.prompt_fingerprint, record.conversation)
        )
        return replace(record, fingerprint=reply, prompt_fingerprint=prompt, conversation=conversation)

    def _add_sampled(self, record: Record) -> Contribution | None:
        outcome, at_base_rate = record.outcome, "base" in record.traits.drawn
        checked = outcome in ("clean", "violation")
        # A partly scored reply could have been a violation. Leaving it out would inflate the violation rate.
        scored = outcome == "reference_fault" or any(choice.method for choice in record.choices)
        examined = checked or record.flagged or scored
        if record.choices:
            self._test_sampler(record)
        surprise = (
            self._test_surprise(record, api if (api := record.traits.endpoint) in GROUPS else "chat")
            if checked
            else None
        )
        if examined:
            self._update_totals(record)
        last_seen = self._replies.get(record.fingerprint)
        new, violated_before = last_seen is None, record.fingerprint in self._violating_replies
        if checked and (last_seen is None or self._sampled - last_seen >= REPEAT_SPACING):
            self._replies.note(record.fingerprint, self._sampled)
            if outcome == "clean":
                self.last_clean = max(record.time, self.last_clean or 0)
        if examined and new:
            self._toward_fail(record, slices_of(record.traits), at_base_rate)
        elif examined:
            self.repeats += 1
            if not violated_before:  # a fault can change the logprobs of a reply whose tokens are the same
                self._toward_fail(record, [REPEATED], at_base_rate=False)
        if record.findings:
            self._violating_replies.note(record.fingerprint, self._sampled)
        if not at_base_rate:
            return None
        if record.neutral and not record.flagged:
            self.neutral[record.reason or outcome] += 1
            return None
        if new and outcome == "clean" and self.since_gross is not None:
            self.since_gross += 1
        suspect = outcome == "violation" or record.flagged
        judged = checked or suspect
        failed = record.reason in CANDIDATE_FAILURES and not self.policy.verdict.failures_tolerated
        distinct = new or (outcome == "violation" and not violated_before)
        if distinct and outcome == "clean" and record.earlier_steps:
            distinct = self._within_share(record.conversation)
        if surprise and distinct and outcome == "clean":
            surprise.supporting += 1
        return Contribution(
            record.time,
            SampledRequest(kinds_of(record), None if checked else record.reason or outcome),
            among_replies=suspect if judged and distinct else None,
            among_requests=suspect or failed if judged or failed else None,
        )

    def _within_share(self, conversation: str | None) -> bool:
        """Count a conversation's later clean step, and say whether it fits within `CONVERSATION_SHARE`.

        The first step is not in `_later_steps`, but uses up part of the share too.
        """
        rules, later = self.policy.verdict, self._later_steps.get(conversation, 0) + 1
        if later + 1 > CONVERSATION_SHARE * max(
            fewest_to_pass(rules.budget, rules.alpha), rules.min_audits, self.evidence + 1
        ):
            self.steps_over_share += 1
            return False
        self._later_steps.note(conversation, later)
        return True

    def _add_control(self, record: Record) -> Contribution | None:
        """A control has only text, which often cannot be judged. That is not held against a pass."""
        if record.outcome not in ("clean", "violation"):
            failed = record.reason in CANDIDATE_FAILURES
            self.controls["failed" if failed else "unjudged"] += 1
            if failed and not self.policy.verdict.failures_tolerated:
                return Contribution(record.time, control="failed")
            return Contribution(record.time, control="flagged" if record.flagged else "unjudged")
        self.controls["judged"] += 1
        self._test_surprise(record, CONTROL)
        # Controls get keys of their own: the same reply may have been seen when logprobs were asked for.
        key = record.fingerprint and f"{CONTROL} {record.fingerprint}"
        if key not in self._replies:
            self._replies.note(key, self._sampled)
            self._toward_fail(record, [CONTROL], at_base_rate=False)
        return Contribution(record.time, control="violation" if record.outcome == "violation" else "clean")

    def _add_baseline(self, record: Record) -> None:
        """Toward a fail, a prompt counts once as clean and once as a violation, however often it is sent."""
        if record.build_changed or not record.item:
            return
        self.baseline_rounds += record.ends_round
        checked = record.outcome in ("clean", "violation")
        state: str = record.outcome if checked else "left_out" if record.neutral else "unjudged"
        if state == "clean" and not any(choice.checked for choice in record.choices):
            state = "same_prompt"
        if record.findings or (checked and record.item not in self.baseline):
            self._toward_fail(record, [BASELINE], at_base_rate=False)
        # Any replica may be the one that sends a baseline prompt, so such a failure singles out none of them.
        if self.enforced.slices[BASELINE].shown_at is not None:
            self._blame_everybody()
        self.baseline[record.item] = state

    def _update_totals(self, record: Record) -> None:
        """Update the totals that every examined reply adds to, even a repeated one."""
        self.scoring_fault, self.cache_fault = record.scoring_fault, record.cache_fault
        if record.by_itself and (record.scoring_fault or record.cache_fault):
            self.since_contradiction = 0
        elif record.outcome == "clean" and self.since_contradiction is not None:
            self.since_contradiction += 1
        if not record.neutral:
            self.levels.add(record.evidence)
        if record.outcome == "clean":
            picks = any(
                each.measures.keys() & {"agreement", "sampling", "surprise"} for each in record.choices
            )
            for stage in record.unverified if picks else (*record.unverified, "pick"):
                self.unverified[f"{record.traits.endpoint} {stage}"] += 1
            for choice in record.choices:
                scored, tokens = self.tokens_scored
                self.tokens_scored = scored + choice.checked, tokens + choice.tokens
        for choice in record.choices:
            self.applied.update(choice.measures.keys())
            if record.findings and "first" in (kl := choice.measures.get("kl", {})):
                self.first_token_kl[0] += kl["first"]
                self.first_token_kl[1] += kl["mean"]
        if any(finding.gross for finding in record.findings):
            self.since_gross = 0
        if record.waived != self.waived:
            if not set(self.waived) <= set(record.waived):  # a waiver ended, so gather the evidence again
                self.as_audited, self.as_arrived = (PassEvidence(self.policy.verdict) for _ in range(2))
                self.order.waiting.clear()
                self._replies.clear()
                self._later_steps.clear()
                for test in self.surprise.values():
                    test.supporting = 0
            self.waived = record.waived

    def _test_sampler(self, record: Record) -> None:
        """Repeats count, since each is a fresh random draw, unless they also repeat the request's seed."""
        ratios = record.choices[0].measures.get("sampling")
        if ratios and record.seed_fingerprint not in self._seeds:
            self._seeds.note(record.seed_fingerprint, self._sampled)
            if self.sampler.add(ratios):
                self._fail_as_a_whole("sampling")

    def _test_surprise(self, record: Record, group: str) -> Surprise | None:
        """Add the reply to the surprise test of `group`, and return that test. None if it does not apply.

        As in `_test_sampler`, a reply that repeats a seed is not added again.
        """
        measures = next(filter(None, (each.measures.get("surprise") for each in record.choices)), None)
        if measures is None:
            return None
        test = self.surprise[group]
        if record.seed_fingerprint not in self._seeds:
            self._seeds.note(record.seed_fingerprint, self._sampled)
            key = record.conversation if record.earlier_steps else record.prompt_fingerprint
            before = self._surprise_gains.get(key, 0)
            gain = test.add(measures, toward_fail=before < 1000 * MAX_GAIN)
            if before < 1000 * MAX_GAIN and (gain > 0 or before):
                self._surprise_gains.note(key, max(0, before + round(1000 * gain)))
            if test.shown:
                self._fail_as_a_whole("surprise")
        return test

    def _fail_as_a_whole(self, check: str) -> None:
        """Fail the run on the sampler or surprise test. Neither has violations to trace to a culprit."""
        self.fail.failed = True
        if self.policy.action(check) == "block":
            self.enforced.failed = True
            self._blame_everybody()

    def _blame_everybody(self) -> None:
        for culprits in self.culprits.values():
            culprits.everybody = True

    def _toward_fail(self, record: Record, names: list[str], at_base_rate: bool) -> None:
        # Count one choice only. Otherwise a client could raise the chance of a false alarm by raising `n`.
        findings = record.findings and [
            each for each in record.findings if each.gross or each.choice == record.counted_choice
        ]
        if findings:
            # A prompt or a conversation counts as one violation at most, so that a noisy one cannot fail a
            # run. Gross violations all count, unless the request is greedy and its prompt has counted before.
            gross, seen = any(each.gross for each in findings), self._violating_prompts
            if record.prompt_fingerprint in seen and (record.traits.greedy or not gross):
                return
            if record.conversation in seen and not gross:
                return
            seen.note(record.prompt_fingerprint, self._sampled)
            seen.note(record.conversation, self._sampled)
        elif record.conversation in self._violating_prompts:
            names = []  # its violations no longer count, so its clean steps must not water the rate down
        self.fail.add(names, findings, at_base_rate, record)
        if self.enforced is not self.fail:
            findings = [finding for finding in findings if self.policy.action(finding.check) == "block"]
            self.enforced.add(names, findings, at_base_rate, record)
        for scope, culprits in self.culprits.items():
            culprits.add(getattr(record.traits, scope), names, findings, at_base_rate, record, self.enforced)
