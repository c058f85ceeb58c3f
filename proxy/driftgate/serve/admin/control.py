"""The routes that change the proxy's state. None of them interrupts a client's connection."""

from aiohttp import web
from pydantic import ValidationError

from driftgate.core.config import ConfigError, bad_value, unknown_key
from driftgate.core.wire.jsontext import parse_object
from driftgate.serve.admin.access import require_admin
from driftgate.serve.admin.proxy import Adjustable, Proxy


def routes(proxy: Proxy) -> list[web.RouteDef]:
    def answer(**fields: object) -> web.Response:
        return web.json_response(fields | {"run": proxy.auditor.recorder.run.id})

    async def adjust(request: web.Request) -> web.Response:
        require_admin(request, proxy.settings)
        changes = parse_object(await request.read())
        if changes is None:
            return _bad_request('The body should be a JSON object, such as {"sample_rate": 0.2}.')
        for name in changes.keys() - Adjustable.model_fields.keys():
            return _bad_request(f"{name:.60}: {unknown_key(name[:60], Adjustable.model_fields)}")
        try:
            await proxy.adjust(changes)
        except ValidationError as error:
            return _bad_request("; ".join(f"{each['loc'][0]} {bad_value(each)}" for each in error.errors()))
        return web.json_response(proxy.adjustable)

    async def reload_policy(request: web.Request) -> web.Response:
        require_admin(request, proxy.settings)
        try:
            return answer(changed=await proxy.reload_policy())
        except ConfigError as error:
            return _bad_request(f"The old policy stays in force. {error}")

    async def start_run(request: web.Request) -> web.Response:
        require_admin(request, proxy.settings)
        await proxy.auditor.recorder.start_afresh()
        return answer()

    async def reset_breaker(request: web.Request) -> web.Response:
        require_admin(request, proxy.settings)
        return answer(reset=await proxy.reset_breaker())

    return [
        web.patch("/settings", adjust),
        web.post("/policy/reload", reload_policy),
        web.post("/runs", start_run),
        web.post("/breaker/reset", reset_breaker),
    ]


def _bad_request(why: str) -> web.Response:
    return web.json_response({"error": why}, status=400)
