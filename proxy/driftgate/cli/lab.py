"""`driftgate lab`: serves a small model to test against, with or without injected faults."""

import asyncio
import signal

import click
from aiohttp import web

from driftgate.core.setting_types import Address, parse_address
from driftgate.lab import Faults, LabConfig, LabError, create_app
from driftgate.lab.config import DTYPES, FAULTS, MODELS, parse_faults

DEFAULTS = LabConfig()
FAULT_FORMS = ", ".join(name if read is None else f"{name}=N" for name, read in FAULTS.items())


def _address(context: click.Context, option: click.Parameter, text: str) -> Address:
    try:
        return parse_address(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _faults(context: click.Context, option: click.Parameter, specs: tuple[str, ...]) -> Faults:
    try:
        return parse_faults(specs)
    except LabError as error:
        raise click.BadParameter(str(error)) from None


@click.command(context_settings={"show_default": True})
@click.option(
    "--model", type=click.Choice(MODELS), default=DEFAULTS.model, help="smollm2 needs the lab extra."
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:8000",
    callback=_address,
    help="Port 0 picks a free one.",
)
@click.option("--dtype", type=click.Choice(DTYPES), default=DEFAULTS.dtype, help="bfloat16 adds only noise.")
@click.option("--served-name", default=DEFAULTS.served_name, help="The model's name in the API.")
@click.option("--api-key", help="Require this bearer token on /v1 routes.")
@click.option("--served-version", default=DEFAULTS.version, help="What /version reports.")
@click.option("--adapter", metavar="NAME", help="Also serve a LoRA adapter, with this name as its seed.")
@click.option("--speculative", is_flag=True, help="Decode speculatively, without bias.")
@click.option("--scale-out", is_flag=True, help="Serve vLLM's render and derender routes for chat.")
@click.option(
    "--fault",
    "faults",
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=_faults,
    help=f"Any of: {FAULT_FORMS}.",
)
def lab(
    model: str,
    listen: Address,
    dtype: str,
    served_name: str,
    api_key: str | None,
    served_version: str,
    adapter: str | None,
    speculative: bool,
    scale_out: bool,
    faults: Faults,
) -> None:
    """Serve a small model with vLLM's API, with or without injected faults.

    Set OPENBLAS_NUM_THREADS=1 when several labs share a few cores.
    """
    try:
        config = LabConfig(
            model,
            dtype,
            served_name,
            api_key,
            served_version,
            faults,
            adapter,
            speculative,
            scale_out=scale_out,
        )
        app = create_app(config)
    except LabError as error:
        raise click.UsageError(str(error)) from None
    asyncio.run(_serve(app, *listen, f"Serving {model} ({dtype}) as {served_name!r}"))


async def _serve(app: web.Application, host: str, port: int, banner: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise click.UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        click.echo(f"{banner} at http://{Address(*runner.addresses[0][:2])}")
        await stop.wait()
    finally:
        await runner.cleanup()
