"""The kinds of traffic that can hold a pass back, by the names under which a policy waives them."""

from driftgate.core.config import printable
from driftgate.core.evidence import Reason

MODEL = "model="
REPLICA = "replica="

UNCHECKED_REFUSAL = Reason.REFUSAL_UNCHECKED

KINDS_BY_SKIP: dict[str, str] = {
    UNCHECKED_REFUSAL: "refusals that could not be put to the reference",
    Reason.TOO_LONG: "requests longer than the reference may score",
    Reason.TOO_LARGE: "requests or replies too large to keep",
    Reason.STATEFUL: "requests whose prompt or reply is kept on the server",
    Reason.HIDDEN_TOKENS: "replies that leave out some of their tokens",
    Reason.UNSUPPORTED_OPTION: "requests with an option that cannot be audited",
    Reason.OPTION_MATTERS: "requests with an unknown option that changes the reply",
    Reason.NO_TOKEN_IDS: "replies whose tokens are not known",
    Reason.ENCODED_REQUEST: "compressed requests or replies",
}
"""Reasons for a skip that follow from the request. The requests skipped for each form a kind of traffic."""

PROMPT_LENGTHS = (256, 1024, 4096, 16384, 65536)
REPLY_LENGTHS = (256, 1024, 4096)

KINDS = {
    "unreadable": "log records that could not be read",
    "images": "requests with images or other media",
    "api=other": "requests to generation routes that driftgate cannot read",
    "api=messages": "Messages requests",
    "api=responses": "Responses requests",
    "api=ollama_chat": "requests to Ollama's /api/chat",
    "api=ollama_generate": "requests to Ollama's /api/generate",
    **KINDS_BY_SKIP,
    "tools": "requests with tools",
    **{f"prompt_tokens>={least}": f"prompts of {least:,} tokens or more" for least in PROMPT_LENGTHS[::-1]},
    **{f"reply_tokens>={least}": f"replies of {least:,} tokens or more" for least in REPLY_LENGTHS[::-1]},
    "sampled": "sampled (not greedy) requests",
    "api=completions": "completion requests",
    "api=chat": "chat requests",
    "greedy": "greedy requests",
    "streamed": "streamed requests",
    "unstreamed": "unstreamed requests",
}
"""Each kind's name and its words in messages, the most specific first. Each model that the candidate lists is
a kind too, as `model=NAME`, and so is each replica."""


def kind_words(name: str) -> str:
    if name.startswith(REPLICA):
        return f"requests to the replica {name.removeprefix(REPLICA)!r}"
    return KINDS.get(name) or f"requests for the model {name.removeprefix(MODEL)!r}"


def known_kind(name: str) -> str:
    if name not in KINDS and not (name.startswith((MODEL, REPLICA)) and name not in (MODEL, REPLICA)):
        choices = ", ".join([*KINDS, f"{MODEL}NAME", f"{REPLICA}NAME"])
        raise ValueError(f"{printable(name):.60} is no kind of traffic. Use one of: {choices}.")
    return name
