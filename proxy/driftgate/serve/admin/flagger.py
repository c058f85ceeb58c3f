"""Flagger's webhooks. Flagger takes a status up to 202 as yes, and logs the body of a no as an event."""

from aiohttp import web

from driftgate.core.wire.jsontext import parse_object
from driftgate.serve.admin.access import require_admin
from driftgate.serve.admin.proxy import Proxy

YES_ON = {"rollout": ("pass", "undecided"), "confirm-promotion": ("pass",), "rollback": ("fail",)}

_MAX_CHECKSUM = 128


def routes(proxy: Proxy) -> list[web.RouteDef]:
    async def gate(request: web.Request) -> web.Response:
        body = parse_object(await request.read()) or {}
        metadata = body.get("metadata") if isinstance(body.get("metadata"), dict) else None
        require_admin(request, proxy.settings, str((metadata or {}).get("token", "")))
        checksum, recorder = body.get("checksum"), proxy.auditor.recorder
        if not (isinstance(checksum, str) and 0 < len(checksum) <= _MAX_CHECKSUM and checksum.isprintable()):
            return web.Response(
                status=400, text="The body needs Flagger's checksum, which names the revision."
            )
        if recorder.run.revision != checksum:  # the audits so far may be of another revision
            await recorder.start_afresh(checksum)
        statement = await proxy.verdict_for_gate()
        verdict, why = statement["verdict"], " ".join(each["message"] for each in statement["reasons"])
        if verdict == "undecided":
            why = " ".join([why, *statement["stepped_down"]])
        if statement["run"]["revision"] != checksum:
            verdict, why = "undecided", "Another revision has just taken this one's place."
        status = 200 if verdict in YES_ON[request.match_info["hook"]] else 409
        return web.Response(status=status, text=f"driftgate: {verdict}. {why}")

    return [web.post(f"/flagger/{{hook:{'|'.join(YES_ON)}}}", gate)]
