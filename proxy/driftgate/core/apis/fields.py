"""Every request field that driftgate knows, and what it can change.

The table covers the OpenAI SDK (chat, completions, Responses), the Anthropic SDK (Messages), and the common
fields of vLLM, SGLang and llama.cpp. A field that is not here is treated like one that is `opaque`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any


class Changes(Flag):
    NOTHING = 0
    PROMPT = auto()
    PICK = auto()
    """Which token is picked from the logits."""
    LOGITS = auto()
    ENDING = auto()
    TEXT = auto()
    """How the tokens become the text that the client gets."""
    ANYTHING = PROMPT | PICK | LOGITS | ENDING | TEXT


@dataclass(frozen=True, slots=True)
class Field:
    changes: Changes
    steers: bool = False
    """With this field set, a greedy decoder may pick a token other than the model's best."""
    opaque: bool = False
    """No check can model the field's effect, so the reference is asked whether it explains a finding."""
    neutral: tuple[Any, ...] = ()
    """The values, besides null, at which the field has no effect."""


UNKNOWN = Field(Changes.ANYTHING, opaque=True)

_PENALTY = Changes.LOGITS | Changes.PICK

_TABLE: list[tuple[str, Field]] = [
    # Bookkeeping, scheduling, caching, and what is reported beside the reply.
    (
        """
        access_programs background background_options betas billing_policy cache_control cache_prompt
        cache_salt diagnostics ec_transfer_params enable_response_messages fallback_credit_token id_slot
        include inference_geo kv_transfer_params logprob_token_ids logprobs max_tool_calls metadata mm_payload
        model n n_probs prediction priority prompt_cache_key prompt_cache_options prompt_cache_retention
        prompt_logprobs request_id return_input_ids_in_sglext return_mm_kwargs return_output_ids_in_sglext
        return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
        routed_experts_prompt_start safety_identifier server_timeout_minutes service_tier session_id speed
        storage_routing store stream stream_interval stream_options timings_per_token top_logprobs user
        user_profile_id workspace_id
        """,
        Field(Changes.NOTHING),
    ),
    # These concern media or beam search. A reference that reads images is sent those that it needs.
    ("image length_penalty media_io_kwargs mm_processor_kwargs", Field(Changes.NOTHING)),
    ("num_ctx", Field(Changes.NOTHING)),  # unless it is too small: see `GenerationRequest.outgrows_context`
    (
        """
        add_generation_prompt add_special_tokens chat_template chat_template_kwargs continue_final_message
        conversation documents input instructions messages previous_input_messages previous_response_id prompt
        prompt_embeds reasoning reasoning_effort system truncate_prompt_tokens truncation_side
        """,
        Field(Changes.PROMPT),
    ),
    # Only a required tool call steers, not an optional one. `GenerationRequest.decoding` tells them apart.
    ("tools", Field(Changes.PROMPT | Changes.PICK | Changes.TEXT, neutral=([],))),
    ("tool_choice", Field(Changes.PROMPT | Changes.PICK | Changes.TEXT)),
    ("parallel_tool_calls", Field(Changes.PICK | Changes.TEXT, neutral=(True,))),
    ("min_p seed temperature top_k top_p", Field(Changes.PICK)),
    (
        "response_format text",
        Field(Changes.PROMPT | Changes.PICK, steers=True, neutral=({"type": "text"},)),
    ),
    (
        """
        ebnf grammar guided_choice guided_grammar guided_json guided_regex json_schema regex structural_tag
        structured_outputs
        """,
        Field(Changes.PICK, steers=True, neutral=("",)),
    ),
    ("best_of typical_p", Field(Changes.PICK, steers=True, neutral=(1,))),
    (
        "dynatemp_range mirostat use_beam_search watermarking xtc_probability",
        Field(Changes.PICK, steers=True, neutral=(0,)),
    ),
    ("dry_multiplier frequency_penalty presence_penalty", Field(_PENALTY, steers=True, neutral=(0,))),
    ("repeat_penalty repetition_penalty", Field(_PENALTY, steers=True, neutral=(1,))),
    (
        "allowed_token_ids bad_words logit_bias thinking_token_budget",
        Field(_PENALTY, steers=True, neutral=([], {})),
    ),
    ("ignore_eos min_tokens", Field(_PENALTY | Changes.ENDING, steers=True, neutral=(0,))),
    ("max_completion_tokens max_output_tokens max_tokens n_predict", Field(Changes.ENDING)),
    ("stop stop_sequences stop_token_ids", Field(Changes.ENDING | Changes.TEXT, neutral=([], ""))),
    (
        """
        audio echo include_reasoning include_stop_str_in_output skip_special_tokens
        spaces_between_special_tokens
        """,
        Field(Changes.TEXT),
    ),
    # Each engine does its own thing with these, and most engines ignore most of them.
    (
        "compaction context_management suffix truncation verbosity",
        Field(Changes.PROMPT, opaque=True, neutral=("", "disabled")),
    ),
    ("repetition_detection", Field(Changes.ENDING, opaque=True)),
    ("modalities moderation", Field(Changes.ENDING | Changes.TEXT, opaque=True, neutral=(["text"],))),
    (
        """
        container fallbacks function_call functions mcp_servers output_config resumption thinking thread
        vllm_xargs web_search_options
        """,
        Field(Changes.ANYTHING, opaque=True, neutral=([],)),
    ),
]

FIELDS: Mapping[str, Field] = {name: field for names, field in _TABLE for name in names.split()}
