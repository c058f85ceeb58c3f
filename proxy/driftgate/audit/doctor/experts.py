"""Whether a model is a mixture of experts. No engine's API says so, so this goes by its name."""

import re

from driftgate.audit.doctor.subject import Subject

_NAMES = re.compile(
    r"moe|mixtral|\dx\d+(\.\d)?b|[-_]a\d+(\.\d+)?[bm](?![a-z])|deepseek-(v[2-9]|r1(?!.*(distill|qwen|llama)))"
    r"|gpt-oss|kimi-k\d|glm-(4\.[5-9]|[5-9])|llama-4|minimax-m\d|dbrx|jamba",
    re.IGNORECASE,
)


def has_experts(*subjects: Subject) -> bool:
    """A server's identity has the path of its weights, which often says more than the served name."""
    return any(_NAMES.search(f"{each.model} {each.engine.identity.build}") for each in subjects)
