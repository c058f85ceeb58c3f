"""A recording says what it is, and any change to it is found and named."""

import gzip
import json

import pytest

from driftgate.core.config import ConfigError
from driftgate.runs.recordings import open_recording
from tests.support.offline import as_golden, read_lines, recorded, write_log
from tests.support.servers import chat, completion, rewriting

FOX_BYTES = dict.fromkeys(map(str, "🦊".encode()), 12)
REQUESTS = [
    chat("One", max_tokens=12),
    chat("Two", max_tokens=12, temperature=1, stream=True, n=3),
    completion(["Three", "Four"], max_tokens=12),
    chat("Five", stop=[" the", "e "]),
    chat("Six", max_tokens=12, logit_bias=FOX_BYTES, frequency_penalty=2),
    chat("One", max_tokens=12, seed=4),
    chat("Refused", model="nonesuch"),
]


@pytest.fixture
async def recording(start_lab, tmp_path):
    return await recorded(
        await start_lab(), write_log(tmp_path / "log.jsonl", REQUESTS), "a.rec", run="build-1"
    )


async def test_it_holds_each_distinct_prompt_once_with_rows_margins_text_and_origin(recording):
    header, *items, closing = read_lines(recording)
    assert (header["driftgate_recording"], header["top_k"], header["origin"]["run"]) == (1, 20, "build-1")
    assert header["origin"]["identity"].startswith("vllm 0.32.0-lab")
    assert [item["source"].rpartition(":")[2] for item in items] == ["1", "2", "3", "3", "4", "5"]
    assert (closing["left_out"], closing["failed"]) == ({"server_refused": 1}, 0)
    row = items[0]["rows"][0]
    values = [logprob for _, logprob in row["top"]]
    assert (len(values), row["top"][0]) == (20, [row["token"], row["logprob"]])
    assert (row["margin_1_2"], row["margin_6_7"]) == (values[0] - values[1], values[5] - values[6])
    assert "".join(each["piece"] for each in items[0]["rows"]) == items[0]["text"] + "<|im_end|>"
    assert len(open_recording(recording)) == 6
    assert not list(recording.parent.glob("*.partial"))


async def test_line_endings_spacing_and_a_byte_order_mark_change_nothing(recording):
    digest = open_recording(recording).digest
    recording.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, read_lines(recording))).encode())
    assert open_recording(recording).digest == digest


def change_token(lines):
    lines[1]["rows"][3]["token"] += 1


def change_text(lines):
    lines[1]["text"] += "!"


def change_number(lines):
    lines[1]["rows"][0]["top"][5][1] -= 1e-6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (change_token, ":2: changed token: the token at position 3"),
        (change_text, ":2: changed text: its tokens do not decode to its text"),
        (change_number, ":2: changed content"),
        (lambda lines: lines.pop(2), ": dropped request: 1 of the 6 recorded are not there"),
        (lambda lines: lines.insert(2, lines[1]), ":3: doubled request"),
        (lambda lines: lines[0]["origin"].update(identity="another"), ":2: foreign identity"),
        (lambda lines: lines[3].update(server="0" * 16), ":4: foreign identity"),
        (lambda lines: lines[-1].update(failed=0, left_out={}), ": the digest does not match"),
        (lambda lines: lines.pop(), ": the closing line is missing"),
        (lambda lines: lines.append(lines[0]), ":9: text after the closing line"),
        (lambda lines: lines[1].pop("rows"), ":2: rows is required"),
        (lambda lines: lines[0].update(driftgate_recording=2), ": a recording of version 2"),
    ],
)
async def test_each_kind_of_change_has_its_own_message(recording, edit, message):
    lines = read_lines(recording)
    edit(lines)
    with pytest.raises(ConfigError) as error:
        open_recording(write_log(recording, lines))
    assert str(error.value).startswith(f"{recording}{message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "neither a recording"),
        (gzip.compress(b"{}"), "unpack it first"),
        (b"[" * 100_000, "neither a recording"),
    ],
    ids=["empty", "gzip", "deep"],
)
def test_another_kind_of_file_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        open_recording(tmp_path / "file")


def rows_one_late(reply):
    content = reply["choices"][0]["logprobs"]["content"]
    content.append(content.pop(0))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (rows_one_late, "not aligned"),
        (lambda reply: reply["choices"][0]["message"].update(content="other words"), "do not decode"),
        (lambda reply: reply.update(system_fingerprint=reply["id"]), "another build answered"),
    ],
)
async def test_nothing_is_written_unless_the_replies_are_sound(start_lab, tmp_path, edit, message):
    lab = await start_lab()
    lab.tamper = rewriting(edit, when=lambda body: "messages" in body)
    with pytest.raises(ConfigError, match=message):
        await recorded(lab, write_log(tmp_path / "log.jsonl", REQUESTS[:2]), "a.rec")
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


def shift_tops(prompt):
    tops = [(row["top"], row["logprob_of_token"]) for row in prompt["rows"]]
    for row, (top, logprob) in zip(prompt["rows"], tops[1:] + tops[-1:], strict=True):
        row.update(top=top, logprob_of_token=logprob)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (shift_tops, r"the rows are shifted: row i predicts token i\+1"),
        (
            lambda prompt: [row.update(gen_index=row["gen_index"] + 1) for row in prompt["rows"]],
            "the rows are shifted: their",
        ),
        (
            lambda prompt: prompt["rows"][1]["top"].append(prompt["rows"][1]["top"][-1]),
            "the row at position 1 lists a token twice",
        ),
        (
            lambda prompt: prompt["rows"][1]["top"].extend(
                [500 + n, prompt["rows"][1]["top"][0][1]] for n in range(1000, 1020)
            ),
            "the row at position 1 has probabilities that sum to over 1",
        ),
        (lambda prompt: prompt["rows"].pop(4), "rows are missing: 1 of 12, the first at gen_index 4"),
        (lambda prompt: prompt["rows"][2].update(token=1), r"the token of row 2 is not generated_ids\[2\]"),
        (
            lambda prompt: prompt["rows"][2].update(logprob_of_token=-30),
            "the token at position 2 has a logprob that differs",
        ),
    ],
)
async def test_a_golden_file_whose_rows_are_shifted_or_missing_is_refused(recording, edit, message):
    golden = as_golden(recording)
    golden["prompts"] = golden["prompts"][:4]
    recording.write_text(json.dumps(golden, indent=1))
    assert len(open_recording(recording)) == 4
    edit(golden["prompts"][1])
    recording.write_text(json.dumps(golden))
    with pytest.raises(ConfigError, match=f"prompts.1: {message}"):
        open_recording(recording)
