"""Trials of asking for the logprobs of given token ids, as with vLLM's `logprob_token_ids`.

On vLLM that wipes the logprobs of every other request in the batch, whoever sent it. So these trials are for
the reference only, and never run beside live traffic.
"""

import asyncio

from driftgate.audit.doctor.result import Result
from driftgate.audit.doctor.subject import Subject, alternatives
from driftgate.core.wire.reply import REFUSALS
from driftgate.engines import OBSERVED_TOP_K, Prober
from driftgate.engines.connection import CallRefused
from driftgate.engines.entries import ID_PREFIX
from driftgate.engines.flare import Flare
from driftgate.engines.sglang import Sglang
from driftgate.engines.tasks import cancel_all

_IDS = [100, 101, 102]
"""Enough tokens that a top list of one cannot hold them all by chance."""
_NEIGHBOUR_TOKENS = 32
_LEAST_OVERLAPS = 2
_WIPED = 2
"""A top list that another request's probe has wiped keeps at most the drawn token and a filler."""


async def chosen_ids(subject: Subject) -> Result:
    engine = subject.engine
    field = "token_ids_logprob" if isinstance(engine, Sglang) else "logprob_token_ids"
    try:
        if await _honoured(subject):
            return subject.found("chosen_ids", "ok", f"{field} is honoured")
    except CallRefused as refusal:
        if refusal.status not in (*REFUSALS, 404):
            raise
        fix = "Export the package again, with a newer Flare." if isinstance(engine, Flare) else None
        if engine.name in ("vllm", "sglang"):  # their probes send it
            fix = "Give driftgate --probe top-k." if engine.name == "vllm" else "Use a newer SGLang."
            return subject.found("chosen_ids", "unfit", f"{field} is refused, so probes fail", fix)
        return subject.found("chosen_ids", "absent", f"{field} is refused", fix)
    return subject.found("chosen_ids", "absent", f"{field} is ignored")


async def _honoured(subject: Subject) -> bool:
    if isinstance(subject.engine, Sglang):
        async with subject.engine.probing(subject.model, 1, exclusive=True) as probe:
            return set(_IDS) <= (await probe(_IDS, _IDS[0], _IDS)).keys()
    body = {"model": subject.model, "prompt": "The sea is", "max_tokens": 1, "temperature": 0, "logprobs": 1}
    answer = await subject.post(body | {"logprob_token_ids": _IDS, "return_tokens_as_token_ids": True})
    listed = {str(each.get("id", each.get("token"))) for row in alternatives(answer) for each in row}
    return set(map(str, _IDS)) <= {name.removeprefix(ID_PREFIX) for name in listed}


async def neighbour(subject: Subject) -> Result:
    """Keep probing while an ordinary request decodes, and see whether its top lists survive."""
    if min(await _list_lengths(subject, 4), default=0) <= _WIPED:
        return subject.found("neighbour", "unknown", "its top lists are too short even with no probe running")
    decoding = asyncio.create_task(_list_lengths(subject, _NEIGHBOUR_TOKENS))
    overlaps = 0
    try:
        while not decoding.done():
            await _honoured(subject)
            overlaps += not decoding.done()
        lengths = await decoding
    finally:
        await cancel_all(decoding)
    if wiped := sum(length <= _WIPED for length in lengths):
        detail = f"probes wiped {wiped} of {len(lengths)} top lists of a request beside them"
        fix = "If the reference has other users who ask for logprobs, give driftgate --probe top-k."
        return subject.found("neighbour", "gap", detail, fix, wiped=wiped)
    if overlaps < _LEAST_OVERLAPS:
        return subject.found("neighbour", "unknown", "probes could not be made to run beside another request")
    return subject.found("neighbour", "ok", f"{overlaps} probes left a request beside them whole", wiped=0)


async def _list_lengths(subject: Subject, length: int) -> list[int]:
    body = subject.engine.for_recording(subject.request(length), OBSERVED_TOP_K)
    body |= {"ignore_eos": True} if isinstance(subject.engine, Prober) else {}
    return [len(row) for row in alternatives(await subject.post(body))]
