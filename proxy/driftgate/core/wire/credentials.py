"""Taking credentials out of a request's body, before it is stored or shown.

Credentials are recognised by field name, at any depth, since gateways and hosted tools each put them in a
different place. A key that is written in a prompt is part of the prompt, and stays.
"""

import re
from contextlib import suppress
from typing import Any

from driftgate.core.wire.jsontext import dump, parse_object

_CREDENTIAL = re.compile(
    r"""
    (api|access|account|private|secret|subscription)_?key | secret | password | credential | cookie
    | authorization | authentication | connection_?string | headers?$
    | (^|access|ad|api|auth|bearer|hf|identity|refresh|session)(?<!pad)_?token$
    | ^(auth|key|api_base|base_url|server_url|mcp_servers)$  # a server's address may have a key in its path
    """,
    re.VERBOSE,
)
_FOR_THE_MODEL = frozenset({"properties", "$defs", "definitions", "arguments", "input"})
"""An object under one of these keys is a schema or a call's arguments. The model reads it, so it is kept."""
_LINK = re.compile(r"(\w+://)(?:[^/?#]*@)?([^?#]*)")


def without_credentials(request: str | bytes) -> str:
    """The body as compact JSON, without credentials. Empty if the body cannot be searched for them."""
    body = parse_object(request.encode(errors="replace") if isinstance(request, str) else request)
    with suppress(RecursionError):
        if body is not None:
            return dump(without_credential_fields(body)).decode()
    return ""


def without_credential_fields(value: Any, name: str = "") -> Any:
    if isinstance(value, dict) and name not in _FOR_THE_MODEL:
        return {
            key: without_credential_fields(each, key)
            for key, each in value.items()
            if not _CREDENTIAL.search(key.lower().replace("-", "_"))
        }
    if isinstance(value, list):
        return [without_credential_fields(each) for each in value]
    if isinstance(value, str) and name.endswith("url") and (link := _LINK.match(value)):
        return link[1] + link[2]  # without the user, and the query that signs it
    return value
