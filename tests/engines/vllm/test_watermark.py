"""Under a watermark, `sampling` counts each draw once."""

from tests.support.servers import chat


async def test_a_wrong_sampler_is_caught_under_a_watermark(start_lab, start_proxy):
    candidate = await start_lab(watermark_key=1, ignore_temperature=True)
    proxy = await start_proxy(candidate, await start_lab(watermark_key=1))
    for number in range(8):
        await proxy.audit(chat(f"sea {number}", temperature=0.4, max_tokens=64))
    verdict = proxy.auditor.verdict()
    assert (verdict["verdict"], verdict["reasons"][0]["check"]) == ("fail", "sampling")


async def test_a_token_outside_top_k_convicts_at_a_repeated_draw_too(start_lab, start_proxy):
    candidate = await start_lab(watermark_key=1, ignore_top_k=True)
    proxy = await start_proxy(candidate, await start_lab(watermark_key=1))
    first, again = [await proxy.audit(chat(temperature=1, top_k=2, seed=1)) for _ in range(2)]
    assert first.findings == again.findings != []
    assert again.choices[0].measures["sampling"]["positions"] == 0
