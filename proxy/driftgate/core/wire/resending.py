"""What makes a client's request unsafe to send again: hosts and keys in its body, and links to media."""

from typing import Any

from driftgate.core.wire.jsontext import Json, walk

# Gateways and engines take a host to call, or a key to call it with, from these fields of a body.
_ROUTING = frozenset(
    """
    api_base api_key authorization aws_access_key_id aws_secret_access_key aws_session_token azure_ad_token
    base_url bootstrap_host bootstrap_port bootstrap_room extra_headers headers kv_transfer_params
    provider_specific_header secret_fields vertex_credentials
    """.split()  # noqa: SIM905
)
_MEDIA = ("image_url", "audio_url", "video_url", "file_url", "source")

NOT_FOR_TRIALS = frozenset(
    """
    best_of cache_salt ec_transfer_params id_slot include logprob_token_ids logprobs max_completion_tokens
    metadata n n_predict n_probs previous_response_id priority prompt_logprobs request_id session_id store
    stream stream_options top_logprobs
    """.split()  # noqa: SIM905
)
"""Fields that driftgate leaves out when it sends a client's request again as a test of its own."""


def without_routing(body: Json) -> Json:
    return {
        name: without_routing(value)
        if name in ("extra_body", "metadata") and isinstance(value, dict)
        else value
        for name, value in body.items()
        if name not in _ROUTING
    }


def links_to_media(body: Json) -> bool:
    """Whether a server would have to fetch a URL to answer this request."""
    return _links_to_media(body.get("input")) or _links_to_media(body.get("messages"))


def _links_to_media(items: Any, depth: int = 3) -> bool:
    """Search a list of turns, their parts, and the parts of a tool's result."""
    return isinstance(items, list) and any(
        any(isinstance(url, str) and "://" in url[:32] for name in _MEDIA for url in walk(item.get(name)))
        or (depth > 1 and any(_links_to_media(item.get(name), depth - 1) for name in ("content", "output")))
        for item in items
        if isinstance(item, dict)
    )
