"""The server flag that mends each gap, by engine."""

from driftgate.engines import Engine

_FLAGS: dict[str, dict[str, str]] = {
    "logprobs": {"vllm": "--logprobs-mode raw_logprobs", "sglang": "SGLANG_RETURN_ORIGINAL_LOGPROB=1"},
    "penalty": {"vllm": "--generation-config vllm", "sglang": "--sampling-defaults openai"},
    "top_k": {"vllm": "--max-logprobs {top_k}"},
    "parser": {"vllm": "--enable-scale-out", "sglang": "--tool-call-parser NAME --reasoning-parser NAME"},
    "cache_counts": {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"},
    "cache": {
        "vllm": "--no-enable-prefix-caching",
        "sglang": "--disable-radix-cache",
        "llamacpp": "--no-cache-prompt",
    },
    "determinism": {
        "vllm": "VLLM_BATCH_INVARIANT=1",
        "sglang": "--enable-deterministic-inference",
        "llamacpp": "--parallel 1",
    },
    "template": {
        "vllm": "--chat-template FILE",
        "sglang": "--chat-template FILE",
        "llamacpp": "--jinja --chat-template-file FILE",
        "ollama": "a Modelfile whose TEMPLATE writes what the model's own does",
    },
}


def restart_with(engine: Engine, gap: str, **values: int) -> str | None:
    """None where the engine has no such flag."""
    flag = _FLAGS[gap].get(engine.name)
    return flag and f"Start the {engine.connection.role} with {flag.format(**values)}."


def either(*fixes: str | None) -> str | None:
    return " Or: ".join(filter(None, fixes)) or None
