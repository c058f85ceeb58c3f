"""Renders a `View` as one self-contained HTML page, and writes it to a file."""

import functools
import hashlib
import math
import os
import uuid
from base64 import b64encode
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2

from driftgate.core.config import ConfigError, require_writable
from driftgate.core.verdict.slices import words
from driftgate.runs.report import charts
from driftgate.runs.report.view import View


def render(view: View) -> bytes:
    page = _environment().get_template("page.html")
    html = page.render(
        view=view,
        verdict=view.verdict,
        evidence=charts.evidence(view.overview, view.policy),
        histograms=charts.histograms(view.overview, view.policy),
        spans=charts.by_position(view.overview),
        csp=content_security_policy(view.live),
        style=_asset("style.css"),
        script=_asset("refresh.js"),
    )
    return html.encode(errors="replace")


def content_security_policy(live: bool) -> str:
    """Allows only the page's own stylesheet and, on the live dashboard, its refresh script."""
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    rules.append(f"style-src {_csp_hash('style.css')}")
    if live:
        rules += [f"script-src {_csp_hash('refresh.js')}", "connect-src 'self'"]
    return "; ".join(rules)


def require_page_path(path: Path, spare: Iterable[str | Path | None] = ()) -> None:
    require_writable(path, spare=spare)
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path}: not an ordinary file. Choose another name for the output.")


def write_page(path: Path, view: View) -> None:
    """Replace the file atomically. If the page holds prompts, only the file's owner may read it."""
    html, target = render(view), path.resolve()
    partial = target.with_name(f".driftgate-{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if view.holds_content else 0o666, exist_ok=False)
        try:
            with partial.open("wb") as file:
                file.write(html)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from error


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("driftgate.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["THRESHOLD_HEIGHT"] = charts.THRESHOLD_HEIGHT
    environment.filters.update(
        whole="{:,.0f}".format,
        at="{:.2f}%".format,
        percent=lambda share: f"{100 * share:.3g}%",
        logprob=lambda value: "" if value is None else f"{value:.3f}",
        sentence=lambda text: text[:1].upper() + text[1:],
        when=lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC",
        duration=_duration,
        figure=_figure,
        legible=_legible,
        words=words,
    )
    return environment


@functools.cache
def _asset(name: str) -> str:
    return (files("driftgate.runs.report") / "templates" / name).read_text(encoding="utf-8")


def _csp_hash(name: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"


def _figure(value: float) -> str:
    """Two significant digits, or a whole number."""
    if not math.isfinite(value) or not value:
        return f"{value:g}"
    if 10 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, power = f"{value:.2g}".partition("e")
    return f"{digits}e{int(power)}" if power else digits


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    name, size = next(((name, size) for name, size in units.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {name}"


def _legible(text: str, keep: str = "") -> str:
    """Escapes the characters that are invisible or reorder nearby text, unless they are in `keep`."""
    return "".join(each if each.isprintable() or each in keep else repr(each)[1:-1] for each in text)
