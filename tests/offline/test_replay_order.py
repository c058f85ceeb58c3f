"""`replay` sends a conversation's steps one after the other, and other conversations beside them."""

import asyncio

from bench.labs import replay


def step(name, number):
    turns = [f"{name} {at}" for at in range(2 * number + 1)]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return {"model": "lab", "messages": messages, "max_tokens": 4, "temperature": 0}


async def test_a_step_waits_for_the_one_before_and_for_no_other(start_lab):
    candidate, events, other_began = await start_lab(), [], asyncio.Event()

    async def noting(request, handler):
        last = (
            (await request.json()).get("messages", [{}])[-1].get("content", "")
            if request.method == "POST"
            else ""
        )
        if last == "Bob 0":
            other_began.set()
        if not last.startswith("Ann"):
            return await handler(request)
        events.append(f"sent {last}")
        await other_began.wait()
        reply = await handler(request)
        events.append(f"answered {last}")
        return reply

    candidate.tamper = noting
    bodies = [*(step("Ann", number) for number in range(3)), step("Bob", 0)]
    _, records = await replay(bodies, candidate.url, (await start_lab()).url)
    assert events == [f"{event} Ann {at}" for at in (0, 2, 4) for event in ("sent", "answered")]
    assert {each.outcome for each in records} == {"clean"}
    assert sorted(each.earlier_steps for each in records) == [0, 0, 1, 2]
    assert len({each.conversation for each in records}) == 2
