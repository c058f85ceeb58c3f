"""Finding a chat's images, and detecting other media, which cannot be sent to any reference."""

from collections.abc import Iterator
from typing import Any

from driftgate.core.wire.jsontext import Json

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def image_urls(body: Json) -> list[str]:
    return [url for part in _parts(body) if (url := _url(part))]


def has_other_media(body: Json) -> bool:
    """Whether the request has audio, video, files, embeddings, or an image that is not given by a URL."""
    turns, prompt = body.get("messages"), body.get("prompt")
    if body.get("audio") or body.get("mm_payload") or body.get("prompt_embeds"):
        return True
    if any(isinstance(each, dict) for each in (prompt if isinstance(prompt, list) else [prompt])):
        return True
    if isinstance(turns, list) and any(isinstance(each, dict) and each.get("audio") for each in turns):
        return True
    return any(part.get("type") not in _TEXT_PARTS and not _url(part) for part in _parts(body))


def with_image_names(turns: list[Json], name: str | None) -> list[Json]:
    """The turns, with each image's `uuid` derived from `name`, or cleared if `name` is None.

    vLLM caches an image under its `uuid`, if it has one, and else under its hash. So a client's own uuids are
    dropped, and a new `name` makes the server encode each image again.
    """
    count = iter(range(1 << 30))

    def renamed(part: Any) -> Any:
        if not (isinstance(part, dict) and _url(part)):
            return part
        return part | {"uuid": name and f"{name}-{next(count)}"}

    return [
        turn | {"content": list(map(renamed, turn["content"]))}
        if isinstance(turn.get("content"), list)
        else turn
        for turn in turns
    ]


def _parts(body: Json) -> Iterator[Json]:
    turns = body.get("messages")
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict) and isinstance(turn.get("content"), list):
            yield from (part for part in turn["content"] if isinstance(part, dict))


def _url(part: Json) -> str | None:
    image = part.get("image_url") if part.get("type") == "image_url" else None
    url = image.get("url") if isinstance(image, dict) else image
    return url if isinstance(url, str) else None
