"""Importing a golden file: another tool's JSON document of greedy replies and their top logprobs."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from driftgate.core.config import ConfigError
from driftgate.core.evidence import Decoding
from driftgate.runs.recordings import model
from driftgate.runs.recordings.model import Item, Logprob, Origin, Position, Recording, TokenId

ROUNDING_TOLERANCE = 1e-3
"""How far `logprob_of_token` may be from the row's own entry, in a file that rounds them differently."""


class _Row(BaseModel):
    gen_index: int
    token: TokenId
    top: Annotated[list[tuple[TokenId, Logprob]], Field(min_length=1)]
    logprob_of_token: Logprob

    @property
    def best(self) -> set[int]:
        highest = max(logprob for _, logprob in self.top)
        return {token for token, logprob in self.top if logprob == highest}


class _Prompt(BaseModel):
    input_ids: Annotated[list[TokenId], Field(min_length=1)]
    generated_ids: Annotated[list[TokenId], Field(min_length=1)]
    rows: list[_Row]


class _Golden(BaseModel):
    model: str
    prompts: Annotated[list[_Prompt], Field(min_length=1)]
    provenance: Any = None


def read_golden(name: str, text: str) -> Recording:
    try:
        golden = _Golden.model_validate_json(text)
    except ValidationError as error:
        problem = model.first_problem(error)
        raise ConfigError(
            f"{name}: neither a recording nor a golden file (up to 256 MiB): {problem}"
        ) from error
    stated = "" if golden.provenance is None else f" (its provenance: {golden.provenance!s:.300})"
    origin = Origin(identity=golden.model + stated, models=(golden.model,), source="golden file")
    recording = Recording(name, origin, model.digest(golden.model_dump()))
    for number, prompt in enumerate(golden.prompts):
        item = _item(origin, number, prompt)
        if fault := _misaligned(prompt) or model.inconsistency(item):
            raise ConfigError(f"{name}: {item.source}: {fault}")
        if item.key in recording:
            raise ConfigError(f"{name}: {item.source}: doubled request: same as {recording[item.key].source}")
        recording.add(item)
    return recording


def _misaligned(prompt: _Prompt) -> str | None:
    """Describe how the rows are out of line with the generated tokens. None if they line up."""
    ids, rows = prompt.generated_ids, sorted(prompt.rows, key=lambda row: row.gen_index)
    indices = [row.gen_index for row in rows]
    for by in (-1, 1, -2, 2):
        if indices == list(range(by, len(ids) + by)):
            return f"the rows are shifted: their gen_index starts at {by}, not 0"
    if missing := sorted(set(range(len(ids))) - set(indices)):
        return f"rows are missing: {len(missing)} of {len(ids)}, the first at gen_index {missing[0]}"
    if len(rows) != len(ids):
        return f"there are {len(rows)} rows for {len(ids)} generated tokens"

    def matches(by: int) -> int:
        return sum(ids[at + by] in row.best for at, row in enumerate(rows) if 0 <= at + by < len(ids))

    if by := max((0, 1, -1, 2, -2), key=matches):
        return f"the rows are shifted: row i predicts token i{by:+d}, not token i"
    wrong = next((row.gen_index for row, token in zip(rows, ids, strict=True) if row.token != token), None)
    return None if wrong is None else f"the token of row {wrong} is not generated_ids[{wrong}]"


def _item(origin: Origin, number: int, prompt: _Prompt) -> Item:
    request = {"prompt": prompt.input_ids, "max_tokens": len(prompt.generated_ids), "temperature": 0}
    rows = []
    for row in sorted(prompt.rows, key=lambda row: row.gen_index):
        listed = dict(row.top).get(row.token, row.logprob_of_token)
        logprob = listed if abs(listed - row.logprob_of_token) <= ROUNDING_TOLERANCE else row.logprob_of_token
        rows.append(Position(token=row.token, logprob=logprob, top=row.top))
    return Item.model_construct(
        key=model.request_key("completions", request),
        server=origin.key,
        source=f"prompts.{number}",
        endpoint="completions",
        request=request,
        model=origin.models[0],
        decoding=Decoding(greedy=True),
        prompt_ids=prompt.input_ids,
        text=None,
        rows=rows,
    )
