"""Prometheus metrics. No label holds a client's text, and most take their values from a fixed set."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from driftgate.core.apis import PATHS
from driftgate.core.config import printable
from driftgate.core.evidence import OUTCOMES, Reason, Record
from driftgate.core.policy import CHECK_NAMES
from driftgate.runs.recorder import headline_measures
from driftgate.serve.meter import NATS, SECONDS, Meter

MAX_MODELS = 100
_LABELLED = "labelled_model"
"""The first part of the meter's keys that record which models have a label. These keys are not exported."""
VERDICTS = ("pass", "fail", "undecided")


class Family(NamedTuple):
    kind: Literal["counter", "gauge"] | tuple[float, ...]
    """For a histogram, the edges of its buckets."""
    about: str
    labels: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """Each label, with the values that are exported even at 0, so that their first increase shows."""


FAMILIES = {
    "requests": Family(
        "counter", "Requests answered.", {"api": (*PATHS, "other"), "status": ("2xx", "4xx", "5xx")}
    ),
    "requests_in_flight": Family("gauge", "Requests being relayed."),
    "added_latency_seconds": Family(
        SECONDS, "Time that the proxy added before a reply began.", {"sampled": ("false", "true")}
    ),
    "audits": Family("counter", "Sampled requests, by how their audit ended.", {"outcome": OUTCOMES}),
    "model_audits": Family(
        "counter",
        "The same, by API and by the model that the candidate lists.",
        {"api": ("chat",), "model": ("",), "outcome": OUTCOMES},
    ),
    "run_info": Family(
        "gauge", "1 for the present run, and this proxy's name in it.", {"run": (), "replica": ()}
    ),
    "slice_failed": Family("gauge", "1 for each slice that the verdict blames.", {"slice": ("all",)}),
    "unaudited": Family("counter", "Skips and errors.", {"reason": (Reason.QUEUE_FULL, Reason.THROTTLED)}),
    "violations": Family("counter", "Audits in which a check failed.", {"check": CHECK_NAMES}),
    "shared_faults": Family("counter", "Audits with a fault that the reference has too."),
    "withheld": Family("counter", "Replies that block mode did not release."),
    "audit_seconds": Family(SECONDS, "From a sampled request's arrival to its record."),
    "mean_kl": Family(NATS, "Mean KL of a reply, in nats."),
    "mean_drift": Family(NATS, "Mean logprob difference of a reply, in nats."),
    "queue_audits": Family("gauge", "Audits that wait for the reference."),
    "queue_bytes": Family("gauge", "Memory held by sampled requests and replies."),
    "reference_tokens": Family("counter", "Tokens that the reference computed."),
    "reference_cached_tokens": Family("counter", "Prompt tokens that the reference took from its cache."),
    "reference_calls": Family(
        "counter", "Calls that ran the reference's model.", {"kind": ("scoring", "probe")}
    ),
    "server_up": Family(
        "gauge",
        "1 if the last attempt to identify the server succeeded.",
        {"role": ("candidate", "reference")},
    ),
    "scoring_trusted": Family("gauge", "0 while the reference's scoring contradicts its probes."),
    "cache_trusted": Family("gauge", "0 while the reference's cached answers contradict its cold ones."),
    "seconds_to_verdict": Family(
        "gauge", "At the present rate. 0 once decided, and +Inf if none is in sight."
    ),
    "admitted_ratio": Family("gauge", "Share of the sampled requests that the throttle lets be audited."),
    "verdict": Family("gauge", "1 for the run's present verdict.", {"verdict": VERDICTS}),
    "coverage_ratio": Family("gauge", "Share of the run's recent sampled requests that was checked."),
    "breaker_tripped": Family("gauge", "1 while generation requests are kept from the candidate."),
    "sample_rate": Family("gauge", "Share of generation requests that is sampled."),
    "ledger_up": Family("gauge", "0 while the ledger cannot be used."),
    "ledger_unsaved_records": Family("gauge", "Records that wait for the ledger."),
    "ledger_lost_records": Family("counter", "Records dropped because too many were waiting for the ledger."),
    "webhook_failures": Family("counter", "Changes of verdict that could not be delivered."),
}


def count_audit(meter: Meter, record: Record) -> None:
    meter["audits", record.outcome] += 1
    meter["model_audits", record.traits.endpoint, _model_label(meter, record), record.outcome] += 1
    if record.reason:
        meter["unaudited", record.reason] += 1
    for check in {finding.check for finding in record.findings if not finding.shared}:
        meter["violations", check] += 1
    meter["shared_faults",] += any(finding.shared for finding in record.findings)
    meter["withheld",] += record.withheld
    work = record.work_done
    meter["reference_tokens",] += work.tokens
    meter["reference_cached_tokens",] += work.cached_tokens
    meter["reference_calls", "scoring"] += work.scoring_calls
    meter["reference_calls", "probe"] += work.probes
    meter.observe(("audit_seconds",), time.time() - record.time, SECONDS)
    for name, value in headline_measures(record).items():
        if name in FAMILIES:
            meter.observe((name,), value, NATS)


def _model_label(meter: Meter, record: Record) -> str:
    """Only the first `MAX_MODELS` models get their own label, since LoRA adapters can add names for ever."""
    model = printable(record.traits.model or "")
    if (_LABELLED, model) not in meter:
        if sum(key[0] == _LABELLED for key in meter) >= MAX_MODELS:
            return "other"
        meter[_LABELLED, model] = 1
    return model


def exposition(meter: Meter, verdict: dict[str, Any]) -> bytes:
    """The body of `/metrics`. It adds the gauges that come from the verdict to `meter`."""
    meter["verdict", verdict["verdict"]] = 1
    meter["coverage_ratio",] = verdict["coverage"]
    meter["scoring_trusted",] = verdict["scoring"]["trusted"]
    meter["cache_trusted",] = verdict["cache"]["trusted"]
    meter["seconds_to_verdict",] = math.inf if (left := verdict["seconds_to_verdict"]) is None else left
    meter["admitted_ratio",] = verdict["queue"]["admitted_share"]
    meter["breaker_tripped",] = verdict["breaker"]["tripped"] or bool(verdict["breaker"]["models"])
    meter["run_info", verdict["run"]["id"] or "", verdict["replica"]] = 1
    for reason in verdict["reasons"] if verdict["verdict"] == "fail" else ():
        meter["slice_failed", printable(reason["slice"])] = 1
    meter["sample_rate",] = verdict["settings"]["sample_rate"]
    meter["ledger_up",] = verdict["ledger"]["problem"] is None
    for role, problem in verdict["servers"].items():
        meter["server_up", role] = problem is None
    return generate_latest(_MeterCollector(meter))


@dataclass
class _MeterCollector(Collector):
    meter: Meter

    def collect(self) -> Iterator[Metric]:
        meter = self.meter
        for name, (kind, about, labels) in FAMILIES.items():
            seen = {key[1 : 1 + len(labels)] for key in meter if key[0] == name}
            series = sorted(seen.union(product(*labels.values())))
            if isinstance(kind, str):
                plain = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
                family = plain(f"driftgate_{name}", about, labels=list(labels))
                for values in series:
                    family.add_metric(values, meter[name, *values])
                yield family
                continue
            histogram = HistogramMetricFamily(f"driftgate_{name}", about, labels=list(labels))
            for values in series:
                counts = accumulate(meter[name, *values, str(at)] for at in range(len(kind) + 1))
                edges = [*map(floatToGoString, kind), "+Inf"]
                histogram.add_metric(
                    values, list(zip(edges, counts, strict=True)), meter[name, *values, "sum"]
                )
            yield histogram
