"""Whether too many requests went unchecked for a pass, and what the operator can do about it."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from driftgate.core.evidence import Reason
from driftgate.core.policy import VerdictRules
from driftgate.core.policy.traffic import KINDS, MODEL, REPLICA, UNCHECKED_REFUSAL, kind_words
from driftgate.core.verdict.kinds import Counts, SampledRequest, Traffic
from driftgate.core.verdict.situation import ReasonEntry, Situation, percent, reason

NOTABLE_SHARE = 0.02
"""A mostly unjudged kind of traffic blocks a pass only if it is more than this share of the requests."""

_NEARLY_ALL = 0.9
"""A message never suggests waiving a kind that makes up this share of the traffic."""
_MAX_KINDS_NAMED = 3
_ROUNDING = 1e-9
_ORDER = {name: at for at, name in enumerate(KINDS)}

_REMEDIES: dict[str, str] = {
    Reason.TOO_LONG: "Give the reference the candidate's context and a prefix cache, or raise "
    "--reference-max-tokens.",
    Reason.MULTIMODAL: "Images need a vLLM reference, and --remote-images send if they come by URL.",
    Reason.TOO_LARGE: "Raise --max-reply-mib.",
    Reason.QUEUE_FULL: "Raise --queue-mib or --reference-concurrency, or lower --sample-rate.",
    Reason.MODEL_UNMAPPED: "Load that model on the reference, or name it there with --model-map.",
    Reason.ENGINE_UNKNOWN: "Give --candidate-key or --candidate-engine.",
    Reason.LOGPROBS_UNKNOWN: "Give --candidate-key or --candidate-logprobs.",
    Reason.REFERENCE_UNREACHABLE: "Check that the reference is up.",
    Reason.REFERENCE_TIMEOUT: "Check the reference's load, or raise --reference-timeout.",
    Reason.REFUSAL_UNCHECKED: "The audits' details say what each server answered.",
    Reason.NO_CHECK_APPLIED: "Without logprobs, a reply must have no penalty, and known sampler settings.",
    "unreadable": "Fix the log, or the logger that wrote it.",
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
    """Counts the checked and unchecked requests, `overall` and for each of the `kinds` of traffic.

    For live traffic it counts the latest requests. For a replay it counts the whole log.
    """

    def __init__(self, traffic: Traffic, rules: VerdictRules, situation: Situation) -> None:
        self._traffic, self._rules = traffic, rules
        self._live = situation.unread is None
        unread = {SampledRequest((kind,), kind): count for kind, count in (situation.unread or {}).items()}
        requests = Counter(traffic.latest) if self._live else traffic.ever + Counter(unread)
        self.overall = Counts()
        self.waived = dict.fromkeys(rules.waived_traffic, 0)
        """Unjudged requests of each kind that the policy waives. The other counts leave them out."""
        by_kind: dict[str, Counts] = {}
        for request, count in requests.items():
            if kind := self._waiver_for(request):
                self.waived[kind] += count
                continue
            self.overall.add(request, count)
            for kind in request.kinds:
                by_kind.setdefault(kind, Counts()).add(request, count)
        in_order = sorted(by_kind, key=lambda kind: (_ORDER.get(kind, _ORDER["tools"] - 0.5), kind))
        alone = [
            kind
            for kind in by_kind
            if kind.startswith(REPLICA) and by_kind[kind].requests == self.overall.requests
        ]
        self.kinds = {kind: by_kind[kind] for kind in in_order if kind not in alone}
        self.mostly_unjudged = [
            kind
            for kind, counts in self.kinds.items()
            if counts.unjudged.total() > counts.requests / 2 and kind not in self.waived
        ]
        least = NOTABLE_SHARE * self.overall.requests + _ROUNDING
        common = [kind for kind in self.mostly_unjudged if self.kinds[kind].requests > least]
        self.holding_back = [] if rules.coverage_lowered else common

    def _waiver_for(self, request: SampledRequest) -> str | None:
        """The waived kind that excuses an unjudged request. Nothing excuses a failure of the candidate."""
        if request.cause is None or request.failed:
            return None
        # An unchecked refusal may be the candidate's failure, so only a waiver of such refusals excuses it.
        kinds = (UNCHECKED_REFUSAL,) if request.cause == UNCHECKED_REFUSAL else request.kinds
        return next((kind for kind in self.waived if kind in kinds), None)

    def obstacles(self) -> Iterator[ReasonEntry]:
        overall, rules = self.overall, self._rules
        if overall.failed.total() > rules.max_candidate_error_rate * overall.requests + _ROUNDING:
            allowed = percent(rules.max_candidate_error_rate)
            yield reason("candidate_errors", f"{self.describe_failures()} A pass allows {allowed}.")
        kinds = self.worth_naming(self.holding_back)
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

    def worth_naming(self, kinds: list[str]) -> list[str]:
        """The few `kinds` that a message should name.

        Kinds overlap, so a kind is left out if the kinds named before it explain its unjudged requests.
        """
        named: list[str] = []
        explained: Counter[str] = Counter()
        if self.overall.coverage < 0.5:  # an outage leaves every kind unjudged, and none of them is its cause
            causes = self.overall.unjudged
            explained.update({why: count for why, count in causes.items() if why.startswith(_OUTAGES)})
        for kind in sorted(kinds, key=self._rank):
            counts = self.kinds[kind]
            if (counts.unjudged - explained).total() > counts.requests / 2:
                named.append(kind)
                explained += counts.unjudged
        return named[:_MAX_KINDS_NAMED]

    def _rank(self, kind: str) -> tuple[bool, bool, float]:
        """Sorts refusals first, since they need a waiver of their own, and then the least judged kinds."""
        counts = self.kinds[kind]
        only_model = kind.startswith(MODEL) and counts.requests == self.overall.requests
        return kind != UNCHECKED_REFUSAL, only_model, -round(counts.unjudged.total() / counts.requests, 1)

    def describe_failures(self) -> str:
        """Says how the candidate failed requests, and names the kind of traffic if they cluster in one."""
        total = self.overall.failed.total()
        ways = ", ".join(f"{count:,} {_FAILURES[why]}" for why, count in self.overall.failed.most_common())
        message = f"The candidate failed {total:,} of {self._scope}: {ways}."
        failed = {kind: counts.failed.total() for kind, counts in self.kinds.items()}
        rates = {kind: n / self.kinds[kind].requests for kind, n in failed.items() if n > total / 2}
        kind = max(rates, key=rates.__getitem__, default=None)
        if kind and total > 2 and rates[kind] > 2 * total / self.overall.requests:
            message += f" It failed {failed[kind]:,} of the {self.kinds[kind].requests:,} {kind_words(kind)}."
        return f"{message} Its own log should say why."

    def requests_needed(self) -> int:
        """How many more checked requests it takes until `obstacles` finds nothing."""
        rules, until = self._rules, self._traffic.requests_until
        if not any(self.obstacles()):
            return 0
        kinds = self.worth_naming(self.holding_back)
        return max(
            until(lambda each: each.failed, rules.max_candidate_error_rate),
            until(lambda each: bool(each.cause) and not self._waiver_for(each), 1 - rules.needed_coverage),
            *(until(partial(_unchecked_of, kind), NOTABLE_SHARE) for kind in kinds),
        )

    @property
    def _scope(self) -> str:
        count = self.overall.requests
        return f"the last {count:,} sampled requests" if self._live else f"the log's {count:,} requests"

    def _unjudged_kind(self, kind: str) -> str:
        counts = self.kinds[kind]
        cause, words = counts.unjudged.most_common(1)[0][0], kind_words(kind)
        share = percent(counts.requests / self.overall.requests)
        advice = [remedy] if (remedy := _remedy(cause)) else []
        if counts.requests < self.overall.requests * _NEARLY_ALL:
            waive = f"add {json.dumps(kind, ensure_ascii=False)} to waived_traffic"
            advice.append(f"To pass without them, {waive} in the policy's [verdict] table.")
        found = f"{counts.unjudged.total():,} of {counts.requests:,} were not judged ({cause})."
        return " ".join([f"{words[0].upper()}{words[1:]} are {share} of the traffic, and {found}", *advice])


def unread_holds_back(rules: VerdictRules, read: int, unread: Mapping[str, int]) -> bool:
    """Whether a log's `unread` requests rule out a pass, even if all the `read` ones are checked."""
    traffic = Traffic(rules.recent_audits)
    traffic.ever[SampledRequest((), None)] = read
    return any(Coverage(traffic, rules, Situation(0, unread=unread)).obstacles())


def _unchecked_of(kind: str, served: SampledRequest) -> bool:
    return served.cause is not None and kind in served.kinds


def _remedy(cause: str) -> str:
    return _REMEDIES.get(cause) or ("Run driftgate doctor." if cause.startswith(_DOCTOR_HELPS) else "")
