"""Which traffic holds a pass back, and what the operator can do about it."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from driftgate.evidence import Reason
from driftgate.policy import VerdictRules
from driftgate.policy.traffic import MODEL, UNCHECKED_REFUSAL, kind_words
from driftgate.verdict.kinds import Breakdown, Counts, Served, Traffic
from driftgate.verdict.situation import Explanation, Situation, percent, reason

NOTABLE_SHARE = 0.02
"""A kind of traffic with more of the requests than this holds a pass back if it is mostly unjudged."""

_NEARLY_ALL = 0.9
"""Waiving a kind that is this much of the traffic is not suggested."""
_MAX_KINDS_NAMED = 3
_ROUNDING = 1e-9

_REMEDIES: dict[str, str] = {
    Reason.TOO_LONG: "Raise --reference-max-tokens, and give the reference as much context as the candidate.",
    Reason.TOO_LARGE: "Raise --max-reply-mib.",
    Reason.QUEUE_FULL: "Raise --queue-mib or --reference-concurrency, or lower --sample-rate.",
    Reason.MODEL_UNMAPPED: "Load that model on the reference, or name it there with --model-map.",
    Reason.ENGINE_UNKNOWN: "Give --candidate-key or --candidate-engine.",
    Reason.LOGPROBS_UNKNOWN: "Give --candidate-key or --candidate-logprobs.",
    Reason.REFERENCE_UNREACHABLE: "Check that the reference is up.",
    Reason.REFERENCE_TIMEOUT: "Check the reference's load, or raise --reference-timeout.",
    Reason.REFUSAL_UNCHECKED: "The audits' details say what each server answered.",
    Reason.NO_CHECK_APPLIED: "Without the candidate's logprobs, only greedy replies can be judged.",
    "unreadable": "Mend the log, or the logger that wrote it.",
}
_OUTAGES = ("reference_", Reason.ENGINE_UNKNOWN, Reason.INTERNAL, Reason.QUEUE_FULL)
_DOCTOR_HELPS = (
    "reference_",
    Reason.NO_TOKEN_IDS,
    Reason.NOT_LOGPROBS,
    Reason.FIELDS_REFUSED,
    Reason.PROMPT_UNKNOWN,
)

_FAILURES: dict[str, str] = {
    Reason.CANDIDATE_ERROR: "got a 5xx",
    Reason.CANDIDATE_BROKE_OFF: "broke off",
    Reason.CANDIDATE_BAD_REPLY: "were garbled",
    Reason.CANDIDATE_REJECTED: "were refused, though the reference accepts them",
    Reason.CANDIDATE_STALLED: "stalled",
    Reason.CANDIDATE_SWALLOWED: "came back empty",
}


class Coverage:
    """Live traffic is judged by its latest requests. A log has no "now", so all of it counts."""

    def __init__(self, traffic: Traffic, rules: VerdictRules, situation: Situation) -> None:
        self._traffic, self._rules = traffic, rules
        self._live = situation.unread is None
        unread = {Served((kind,), kind): count for kind, count in (situation.unread or {}).items()}
        requests = Counter(traffic.latest) if self._live else traffic.ever + Counter(unread)
        self.breakdown = Breakdown(requests, rules.waived_traffic)
        self.overall = self.breakdown.overall

    @property
    def gaps(self) -> dict[str, Counts]:
        """The kinds that are mostly unjudged, however small."""
        return {
            kind: counts
            for kind, counts in self.breakdown.kinds.items()
            if counts.unjudged.total() > counts.requests / 2 and kind not in self.breakdown.waived
        }

    @property
    def holding_back(self) -> dict[str, Counts]:
        least = NOTABLE_SHARE * self.overall.requests + _ROUNDING
        gaps = {} if self._rules.coverage_lowered else self.gaps
        return {kind: counts for kind, counts in gaps.items() if counts.requests > least}

    def obstacles(self) -> Iterator[Explanation]:
        overall, rules = self.overall, self._rules
        if overall.failed.total() > rules.max_candidate_error_rate * overall.requests + _ROUNDING:
            allowed = percent(rules.max_candidate_error_rate)
            yield reason("candidate_errors", f"{self.failures()} A pass allows {allowed}.")
        kinds = self.telling(self.holding_back)
        for kind in kinds:
            yield reason("unjudged_traffic", self._unjudged_kind(kind), name=kind)
        if overall.requests and overall.coverage < rules.needed_coverage - _ROUNDING:
            causes = (overall.unjudged + overall.failed).most_common(3)
            message = (
                f"Only {overall.checked:,} of {self._scope} were checked, and a pass needs "
                f"{percent(rules.needed_coverage)}. The main causes: "
                f"{', '.join(f'{why} ({count:,})' for why, count in causes)}."
            )
            yield reason("coverage", message if kinds else f"{message} {_remedy(causes[0][0])}".rstrip())

    def telling(self, gaps: dict[str, Counts]) -> list[str]:
        """The kinds to name. One whose unjudged requests seem to be those of an earlier one is left out."""
        named: list[str] = []
        explained: Counter[str] = Counter()
        if self.overall.coverage < 0.5:  # an outage leaves every kind unjudged, and none of them is its cause
            causes = self.overall.unjudged
            explained.update({why: count for why, count in causes.items() if why.startswith(_OUTAGES)})
        for kind, counts in sorted(gaps.items(), key=self._rank):
            if (counts.unjudged - explained).total() > counts.requests / 2:
                named.append(kind)
                explained += counts.unjudged
        return named[:_MAX_KINDS_NAMED]

    def _rank(self, gap: tuple[str, Counts]) -> tuple[bool, bool, float]:
        """Refusals come first, since they need a waiver of their own, and then the least judged kinds."""
        kind, counts = gap
        only_model = kind.startswith(MODEL) and counts.requests == self.overall.requests
        return kind != UNCHECKED_REFUSAL, only_model, -round(counts.unjudged.total() / counts.requests, 1)

    def failures(self) -> str:
        """The candidate's own failures, and the kind of traffic in which they gather."""
        overall = self.overall
        total = overall.failed.total()
        ways = ", ".join(f"{count:,} {_FAILURES[why]}" for why, count in overall.failed.most_common())
        message = f"The candidate failed {total:,} of {self._scope}: {ways}."
        most = {kind: each for kind, each in self.breakdown.kinds.items() if each.failed.total() > total / 2}
        kind = max(most, key=lambda kind: most[kind].failed.total() / most[kind].requests, default=None)
        if (
            kind
            and total > 2
            and most[kind].failed.total() / most[kind].requests > 2 * total / overall.requests
        ):
            message += (
                f" It failed {most[kind].failed.total():,} of the {most[kind].requests:,} {kind_words(kind)}."
            )
        return f"{message} Its own log should say why."

    def requests_needed(self) -> int:
        """How many more checked requests clear every obstacle here."""
        rules, until, waiver_for = self._rules, self._traffic.requests_until, self.breakdown.waiver_for
        if not any(self.obstacles()):
            return 0
        return max(
            until(lambda each: each.failed, rules.max_candidate_error_rate),
            until(lambda each: bool(each.cause) and not waiver_for(each), 1 - rules.needed_coverage),
            *(until(partial(_unchecked_of, kind), NOTABLE_SHARE) for kind in self.telling(self.holding_back)),
        )

    @property
    def _scope(self) -> str:
        count = self.overall.requests
        return f"the last {count:,} sampled requests" if self._live else f"the log's {count:,} requests"

    def _unjudged_kind(self, kind: str) -> str:
        counts = self.breakdown.kinds[kind]
        cause, words = counts.unjudged.most_common(1)[0][0], kind_words(kind)
        share = percent(counts.requests / self.overall.requests)
        advice = [remedy] if (remedy := _remedy(cause)) else []
        if counts.requests < self.overall.requests * _NEARLY_ALL:
            name = json.dumps(kind, ensure_ascii=False)
            advice.append(
                f"To pass without them, add {name} to waived_traffic in the policy's [verdict] table."
            )
        found = f"{counts.unjudged.total():,} of {counts.requests:,} were not judged ({cause})."
        return " ".join([f"{words[0].upper()}{words[1:]} are {share} of the traffic, and {found}", *advice])


def unread_holds_back(rules: VerdictRules, read: int, unread: Mapping[str, int]) -> bool:
    """Whether a log's `unread` requests rule out a pass, even if all the `read` ones are checked."""
    traffic = Traffic(rules.recent_audits)
    traffic.ever[Served((), None)] = read
    return any(Coverage(traffic, rules, Situation(0, unread=unread)).obstacles())


def _unchecked_of(kind: str, served: Served) -> bool:
    return served.cause is not None and kind in served.kinds


def _remedy(cause: str) -> str:
    return _REMEDIES.get(cause) or ("Run driftgate doctor." if cause.startswith(_DOCTOR_HELPS) else "")
