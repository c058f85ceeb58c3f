"""Renders self-contained HTML pages, and writes a run's page to a file."""

import functools
import hashlib
import os
import shlex
import uuid
from base64 import b64encode
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2

from driftgate.core.config import ConfigError, require_writable
from driftgate.core.policy.traffic import kind_words
from driftgate.core.verdict.situation import percent
from driftgate.core.verdict.slices import listing, words
from driftgate.runs.report import charts, wording
from driftgate.runs.report.view import View


def render(view: View, root: str | None = None) -> bytes:
    """`root` is the relative URL of the admin port's `/`. It is None in a report file, which has no links."""
    return render_template(
        "page.html",
        root,
        view=view,
        verdict=view.verdict,
        run=view.verdict["run"],
        rules=view.policy.verdict,
        overview=view.overview,
        ledger=view.ledger,
        show_content=view.show_content,
        evidence=charts.evidence(view.overview, view.policy),
        histograms=charts.histograms(view.overview, view.policy),
        spans=charts.by_position(view.overview),
        script=_asset("refresh.js"),
    )


def render_template(name: str, root: str | None, **values: object) -> bytes:
    shared = {"root": root, "csp": content_security_policy(root is not None), "style": _asset("style.css")}
    return _environment().get_template(name).render(shared | values).encode(errors="replace")


def content_security_policy(served: bool) -> str:
    """Allows only the page's own stylesheet and, on the admin port, its refresh script and its forms."""
    rules = ["default-src 'none'", "base-uri 'none'", "img-src data:", f"style-src {_csp_hash('style.css')}"]
    if served:
        rules += [f"script-src {_csp_hash('refresh.js')}", "connect-src 'self'"]
    return "; ".join([*rules, "form-action 'self'" if served else "form-action 'none'"])


def require_page_path(path: Path, must_not_overwrite: Iterable[str | Path | None] = ()) -> None:
    require_writable(path, must_not_overwrite=must_not_overwrite)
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
        logprob=lambda value: "" if value is None else f"{value:.3f}",
        sentence=lambda text: text[:1].upper() + text[1:],
        percent=percent,
        quoted=shlex.quote,
        slice_listing=listing,
        slice_words=words,
        kind_words=kind_words,
        **{name: getattr(wording, name) for name in ("when", "duration", "figure", "legible", "prose")},
    )
    return environment


@functools.cache
def _asset(name: str) -> str:
    return (files("driftgate.runs.report") / "templates" / name).read_text(encoding="utf-8")


def _csp_hash(name: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"
