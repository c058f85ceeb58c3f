"""Helpers for tests of the offline commands."""

import json

from driftgate.offline import commands
from driftgate.offline.compare import record
from driftgate.offline.logs import Inputs
from driftgate.settings import CompareSettings, RecordSettings


def quietly(progress):
    pass


def write_log(path, bodies):
    path.write_text("".join(json.dumps(body) + "\n" for body in bodies))
    return path


async def recorded(server, log, name, **options):
    output = log.with_name(name)
    await record(RecordSettings(server=server.url, **options), Inputs([log]), output, quietly)
    return output


async def compared(*paths, **options):
    urls = {role: options.pop(role).url for role in ("candidate", "reference") if role in options}
    settings = CompareSettings(ledger=str(paths[0].with_name("ledger.db")), **urls, **options)
    return await commands.compare(settings, paths, quietly)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_golden(recording):
    """The same replies, in the golden layout that other tools write."""
    prompts = [
        {
            "prompt": "",
            "input_ids": item["prompt_ids"],
            "generated_ids": [row["token"] for row in item["rows"]],
            "rows": [
                {
                    "gen_index": at,
                    "token": row["token"],
                    "top": row["top"],
                    "logprob_of_token": row["logprob"],
                }
                for at, row in enumerate(item["rows"])
            ],
        }
        for item in read_lines(recording)[1:-1]
    ]
    return {"model": "some/model", "topk": 20, "prompts": prompts}
