"""Evidence for the checks: measured on real engines, or written out by a test."""

import functools
import gzip
import json

from driftgate.core.evidence import Decoding, Evidence, Served
from tests.support.paths import DATA

FOLDER = DATA / "evidence"


def evidence(token_ids, candidate, reference, **decoding):
    served = Served(0, [1], list(token_ids), list(candidate))
    return Evidence.of(served, dict(enumerate(reference)), Decoding(**decoding))


@functools.cache
def measured(name, top_k=None, length=None):
    """Each reply of one set-up. `top_k` cuts the candidate's rows to what a live audit would ask for."""
    replies = []
    with gzip.open(FOLDER / f"{name}.jsonl.gz") as lines:
        for line in map(json.loads, lines):
            candidate = [
                _row(*each, top_k) for each in zip(line["top"], line["ids"], line["lp"], strict=True)
            ]
            reference = [
                _row(*each, None) for each in zip(line["ref_top"], line["ids"], line["ref_lp"], strict=True)
            ]
            replies.append(
                evidence(
                    line["ids"][:length],
                    candidate[:length],
                    reference[:length],
                    greedy=line["temperature"] == 0,
                )
            )
    return replies


def _row(top, served, logprob, top_k):
    best = sorted(top.items(), key=lambda item: -item[1])[:top_k]
    return {int(token): value for token, value in best} | {served: logprob}
