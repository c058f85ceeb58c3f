"""Flagger's webhooks. It reads only the status: up to 202 is yes, and the body of a no becomes an event."""

from aiohttp import web

from driftgate.admin.access import require_right_to_change
from driftgate.admin.proxy import Proxy
from driftgate.wire.jsontext import parse_object

YES_ON = {"rollout": ("pass", "undecided"), "confirm-promotion": ("pass",), "rollback": ("fail",)}

_MAX_CHECKSUM = 128


def routes(proxy: Proxy) -> list[web.RouteDef]:
    async def gate(request: web.Request) -> web.Response:
        body = parse_object(await request.read()) or {}
        metadata = body.get("metadata") if isinstance(body.get("metadata"), dict) else None
        require_right_to_change(request, proxy.settings, str((metadata or {}).get("token", "")))
        checksum, recorder = body.get("checksum"), proxy.auditor.recorder
        if not (isinstance(checksum, str) and 0 < len(checksum) <= _MAX_CHECKSUM and checksum.isprintable()):
            return web.Response(
                status=400, text="The body needs Flagger's checksum, which names the revision."
            )
        if recorder.run.revision != checksum:  # evidence from before is not known to be this revision's
            await recorder.start_afresh(checksum)
        stated = await proxy.verdict_for_gate()
        verdict, why = stated["verdict"], " ".join(each["message"] for each in stated["reasons"])
        if verdict == "undecided":
            why = " ".join([why, *stated["stepped_down"]])
        if stated["run"]["revision"] != checksum:
            verdict, why = "undecided", "Another revision has just taken this one's place."
        status = 200 if verdict in YES_ON[request.match_info["hook"]] else 409
        return web.Response(status=status, text=f"driftgate: {verdict}. {why}")

    return [web.post(f"/flagger/{{hook:{'|'.join(YES_ON)}}}", gate)]
