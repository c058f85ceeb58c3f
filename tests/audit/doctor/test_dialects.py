"""Every dialect that has a double, in both roles. llama.cpp is tried for real, in tests/real."""

import pytest

METHODS = {"sglang": "scoring", "sparkinfer": "scoring", "flare": "scoring", "openai": "regeneration"}


@pytest.mark.parametrize("dialect", METHODS)
async def test_each_is_fit_as_a_candidate(examine, start_engine, dialect):
    report = await examine(await start_engine(dialect), await start_engine("vllm"))
    assert report["identity", "candidate"]["measured"]["engine"] == dialect
    assert report.having("unfit") == set()
    assert report["closeness", "pair"]["status"] == "ok"
    assert {"drift", "kl"} <= set(report.advice["checks"])
    assert ("agreement" in report.advice["left_out"]) == (dialect == "flare")
    assert ("prompt" in report.advice["checks"]) == (dialect in ("sglang", "flare"))


@pytest.mark.parametrize("dialect", METHODS)
async def test_each_is_fit_as_a_reference(examine, start_engine, dialect):
    report = await examine(await start_engine("vllm"), await start_engine(dialect))
    assert report.having("unfit") == set()
    assert report.advice["method"] == METHODS[dialect]
    if METHODS[dialect] == "scoring":
        assert {("alignment", "reference"), ("self_agreement", "reference")} <= report.having("ok")
    shows_ids = dialect in ("sglang", "flare")
    assert report["tokenizer", "pair"]["status"] == ("ok" if shows_ids else "unknown")
    assert report["chosen_ids", "reference"]["status"] == ("ok" if shows_ids else "absent")


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ("sparkinfer", {"broken_scalars": True}),
        ("sglang", {"faults": {"scoring_shift": True}}),
        ("flare", {"faults": {"scoring_offset_after": 0}}),
    ],
)
async def test_broken_scoring_is_found_in_each(examine, start_engine, dialect, options):
    report = await examine(await start_engine("vllm"), await start_engine(dialect, **options))
    assert {trial for trial, _ in report.having("unfit")} & {"scoring", "self_agreement"}


@pytest.mark.parametrize(("original", "mode"), [(False, "processed"), (True, "raw")])
async def test_sglangs_scaled_logprobs_are_told_from_raw_ones(examine, start_engine, original, mode):
    report = await examine(
        await start_engine("sglang", original_logprobs=original), await start_engine("vllm")
    )
    result = report["logprobs", "candidate"]
    assert result["measured"]["mode"] == mode
    assert ("SGLANG_RETURN_ORIGINAL_LOGPROB=1" in (result["fix"] or "")) != original


async def test_an_old_flare_package_is_probed(examine, start_engine):
    reference = await start_engine("flare", old_package=True, prompt_logprobs=False)
    report = await examine(await start_engine("vllm"), reference)
    assert report.advice["method"] == "probes"
    assert "--prompt-logprobs" in report["scoring", "reference"]["fix"]
    assert report["chosen_ids", "reference"]["status"] == "absent"


async def test_a_server_without_logprobs_is_audited_by_its_text_and_is_no_reference(examine, start_engine):
    bare, lab = (
        await start_engine("openai", flavour="tensorrt", top_logprobs=False),
        await start_engine("vllm"),
    )
    advice = (await examine(bare, lab)).advice
    assert advice["flags"] == ["--policy", "near-tie", "--evidence", "text"]
    assert "kl" in advice["left_out"]
    assert not (await examine(lab, bare)).whole["fit"]


async def test_a_pair_with_no_ids_and_no_tokeniser_is_unfit(examine, start_engine):
    report = await examine(await start_engine("openai"), await start_engine("flare"))
    assert report.having("unfit") == {("token_ids", "pair")}


async def test_another_template_shows_in_the_counts_alone(examine, start_engine):
    report = await examine(await start_engine("openai", {"double_bos": True}), await start_engine("vllm"))
    assert ("template", "pair") in report.having("gap")
    fix = report["template", "pair"]["fix"]
    assert fix.startswith("Start the candidate with a Modelfile")
