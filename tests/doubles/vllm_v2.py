"""vLLM's V2 model runner, as far as it scores chosen tokens after a cached prompt. It follows the source.

It is a `tamper` for a lab, which it asks for each position.
"""

import base64
import io

import aiohttp
import numpy as np
from aiohttp import web

PATH = "/inference/v1/generate"


def v2_runner(lab, shift=0):
    """With a `shift`, each row holds the scores of that many positions earlier."""

    async def complete(body, tokens, **fields):
        asked = {"model": body["model"], "prompt": tokens, "max_tokens": 1, "cache_salt": body["cache_salt"]}
        async with aiohttp.request("POST", lab.url + "/v1/completions", json=asked | fields) as reply:
            return await reply.json()

    async def tamper(request, handler):
        if request.path != PATH:
            return await handler(request)
        body = await request.json()
        params, tokens = body["sampling_params"], body["token_ids"]
        start, wanted = params["prompt_logprob_start"], params["prompt_logprob_token_ids"]
        assert (len(wanted), params["skip_reading_prefix_cache"]) == (len(tokens) - 1 - start, False)
        usage = (await complete(body, tokens))["usage"]
        if usage["prompt_tokens_details"]["cached_tokens"] > start:
            return web.json_response({"usage": usage, "prompt_token_id_logprobs": None})
        table = np.full((len(wanted), max(map(len, wanted))), -np.inf, np.float32)
        for at, ids in enumerate(wanted):
            fields = {"logprobs": 1, "logprob_token_ids": ids, "return_tokens_as_token_ids": True}
            answer = await complete(body, tokens[: start + at + 1 - shift], **fields)
            (row,) = answer["choices"][0]["logprobs"]["top_logprobs"]
            table[at, : len(ids)] = [row[f"token_id:{each}"] for each in ids]
        np.save(file := io.BytesIO(), table)
        encoded = base64.b64encode(file.getvalue()).decode()
        return web.json_response({"usage": usage, "prompt_token_id_logprobs": encoded})

    return tamper
