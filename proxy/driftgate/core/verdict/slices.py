"""Slices: parts of the traffic that are tested separately, so that a fault in rare traffic still shows."""

from driftgate.core.evidence import BASELINE, CONTROL, LARGE_REQUEST_BYTES, Traits
from driftgate.core.policy.traffic import MODEL, REPLICA

ALL = "all"
LARGE = f"request_bytes>={LARGE_REQUEST_BYTES}"
REPEATED = "repeated"

DEPTHS = {least: f"prompt_tokens>={least}" for least in (1024, 4096, 16_384, 32_768, 65_536, 128_000)}
"""The slices by depth, which is prompt length. A prompt counts in every one whose minimum it reaches."""

DESCRIPTIONS = {
    ALL: "replies",
    **{name: f"replies to long prompts ({least:,} tokens or more)" for least, name in DEPTHS.items()},
    "256<=prompt_tokens<1024": "replies to prompts of 256 to 1,023 tokens",
    "prompt_tokens<256": "replies to short prompts (under 256 tokens)",
    LARGE: f"replies to large requests ({LARGE_REQUEST_BYTES:,} bytes or more)",
    "reply_tokens>=256": "long replies (256 tokens or more)",
    "32<=reply_tokens<256": "replies of 32 to 255 tokens",
    "reply_tokens<32": "short replies (under 32 tokens)",
    "cache_hit": "replies that hit the prefix cache",
    "cache_miss": "replies that missed the prefix cache",
    "load>=16": "replies under heavy load (16 or more other requests)",
    "1<=load<16": "replies under light load (1 to 15 other requests)",
    "load=0": "replies served alone",
    "tools": "replies to requests with tools",
    "greedy": "greedy replies",
    "sampled": "sampled (not greedy) replies",
    "streamed": "streamed replies",
    "unstreamed": "unstreamed replies",
    REPEATED: "repeats of replies that were clean before",
    CONTROL: "replies to untouched requests (controls)",
    BASELINE: "replies to the baseline's prompts",
}

SCOPES = {"replica": REPLICA, "model": MODEL}
"""The fields of `Traits` that get one slice for each value, with the prefix of those slices' names."""

_LABELS = {
    **{name: f"prompts of {least:,} tokens or more" for least, name in DEPTHS.items()},
    "256<=prompt_tokens<1024": "prompts of 256 to 1,023 tokens",
    "prompt_tokens<256": "prompts under 256 tokens",
    LARGE: "large requests",
    "reply_tokens>=256": "long replies",
    "reply_tokens<32": "short replies",
    "cache_hit": "cache hits",
    "cache_miss": "cache misses",
    "load>=16": "heavy load",
    "1<=load<16": "light load",
    "tools": "requests with tools",
    "sampled": "sampled replies",
    ALL: "all replies",
}


def words(name: str) -> str:
    kind, _, member = name.partition("=")
    return DESCRIPTIONS.get(name) or f"replies from the {kind} {member!r}"


def label(name: str) -> str:
    """Like `words`, but short enough for a list."""
    return _LABELS.get(name) or words(name)


def listing(names: list[str]) -> str:
    """The slices' labels, as one list. Of the nested `DEPTHS`, only the shallowest is named."""
    deeper = [name for name in names if name in DEPTHS.values()][1:]
    return "; ".join(label(name) for name in names if name not in deeper)


def slices_of(traits: Traits) -> list[str]:
    """The slices that an audit counts in.

    A request that only --large-sample-rate or --tools-sample-rate chose counts in that one slice, because it
    would bias the others.
    """
    drawn = traits.drawn
    if CONTROL in drawn:
        return [CONTROL]
    at_base_rate = "base" in drawn
    names = []
    if traits.request_bytes >= LARGE_REQUEST_BYTES and (at_base_rate or "large" in drawn):
        names.append(LARGE)
    if traits.tools and (at_base_rate or "tools" in drawn):
        names.append("tools")
    if not at_base_rate:
        return names
    prompt, reply, load = traits.prompt_tokens, traits.reply_tokens, traits.load
    names += (
        ALL,
        "load=0" if load == 0 else "1<=load<16" if load < 16 else "load>=16",
        "greedy" if traits.greedy else "sampled",
        "streamed" if traits.streamed else "unstreamed",
    )
    if prompt:  # a length that is not known is in no slice
        depths = [name for least, name in DEPTHS.items() if prompt >= least]
        names += depths or [_by_length("prompt_tokens", prompt, 256, 1024)]
    if reply:
        names.append(_by_length("reply_tokens", reply, 32, 256))
    if traits.cache_hit is not None:
        names.append("cache_hit" if traits.cache_hit else "cache_miss")
    if traits.model is not None:
        names.append(MODEL + traits.model)
    if traits.replica is not None:
        names.append(REPLICA + traits.replica)
    return names


def _by_length(name: str, length: int, short: int, long: int) -> str:
    if length < short:
        return f"{name}<{short}"
    return f"{short}<={name}<{long}" if length < long else f"{name}>={long}"
