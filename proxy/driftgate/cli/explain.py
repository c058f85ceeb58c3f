"""`driftgate explain`: prints one audit, token by token."""

import asyncio
import logging

import click
from rich.console import Console
from rich.text import Text

from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.cli.results import plain_console, table_of
from driftgate.core.config import printable
from driftgate.core.evidence import Row, likeliest
from driftgate.offline.explain import Explanation
from driftgate.offline.explain import explain as find
from driftgate.runs.report.audits import tokens_to_compare
from driftgate.runs.report.delivery import DELIVERY_CHECKS, Delivery
from driftgate.runs.report.wording import legible
from driftgate.settings import ExplainSettings


@click.command()
@click.argument("audit_id")
@click.option("--reprobe", is_flag=True, help="Probe the candidate at the worst position, on a cold cache.")
@with_settings(ExplainSettings)
def explain(settings: ExplainSettings, audit_id: str, reprobe: bool) -> None:
    """Show one audit token by token. Give the start of its id, its X-Request-Id or its reply's id."""
    with logging_to_stderr(settings.log_format, logging.CRITICAL):
        found = asyncio.run(find(settings, audit_id, reprobe))
    console, record = plain_console(), found.record
    console.print(f"Audit {record.id}: {record.outcome}" + (f" ({record.reason})" if record.reason else ""))
    lines = [f"candidate: {found.binding.candidate}", f"reference: {found.binding.reference}", record.detail]
    told = {"replica": record.traits.replica, "request id": record.request_id, "reply id": record.reply_id}
    lines[2:2] = [f"{name}: {value}" for name, value in told.items() if value]
    for line in filter(None, [*lines, *(finding.message for finding in record.findings)]):
        console.print(f"  {printable(line)}", soft_wrap=True)
    if not found.token_ids:
        keep = "violations" if record.findings else "all"
        console.print(f"\nIts tokens were not stored. To see them next time, use --keep-content {keep}.")
        return
    console.print()
    if found.delivery:
        _show_delivery(console, found.delivery)
        if found.cold is None and all(each.check in DELIVERY_CHECKS for each in record.findings):
            return  # no finding is about the logprobs, so leave out their tables
    _show_tokens(console, found)
    if found.worst is not None:
        _show_distributions(console, found, found.worst)
    if found.commands:
        console.print(f"To reproduce it, on the {' and then the '.join(found.commands)} (add your keys):")
        console.print("\n".join(found.commands.values()), soft_wrap=True)
    if found.conclusion:
        console.print(f"\n{found.conclusion}")


def _show_delivery(console: Console, delivery: Delivery) -> None:
    console.print("The model wrote:")
    for line in delivery.written.split("\n"):
        console.print(Text(f"  {printable(line)}"), soft_wrap=True)
    for part in delivery.parts:
        if not part.differs:
            console.print(
                Text(f"\n{part.label}, as expected: {legible(part.delivered.before)}"), soft_wrap=True
            )
            continue
        console.print(f"\n{part.label} differs, between « and »:")
        for name, (before, differing, after) in (("expected ", part.expected), ("delivered", part.delivered)):
            marked = (f"«{legible(differing)}»", "bold red")
            console.print(
                Text.assemble(f"  {name}  {legible(before)}", marked, legible(after)), soft_wrap=True
            )


def _name(found: Explanation, token: int) -> str:
    return repr(found.names[token]) if token in found.names else f"#{token}"


def _value(row: Row | None, token: int) -> str:
    return f"{row[token]:.3f}" if row and token in row else ""


def _show_tokens(console: Console, found: Explanation) -> None:
    table = table_of("Position", "token", "candidate", "reference", "")
    table.columns[1].justify = table.columns[4].justify = "left"
    greedy, diverged = found.record.traits.greedy, False
    for at, token in enumerate(found.token_ids):
        reference, notes = found.reference.get(at), []
        if greedy and reference and reference.get(token) != max(reference.values()):
            best = _name(found, likeliest(reference))
            notes.append(f"{'the reference' if diverged else 'leaves the reference, which'} prefers {best}")
            diverged = True
        notes += ["furthest apart"] * (at == found.worst)
        cells = str(at), _name(found, token), _value(found.candidate[at], token), _value(reference, token)
        table.add_row(*cells, "<- " + "; ".join(notes) if notes else "", style="bold red" if notes else None)
    console.print(table, "")


def _show_distributions(console: Console, found: Explanation, at: int) -> None:
    rows = {"candidate": found.candidate[at], "reference": found.reference[at]}
    rows |= {"candidate, cold": found.cold} if found.cold else {}
    table = table_of(f"Logprobs at position {at}", *rows)
    for token in tokens_to_compare(found.reference[at], found.candidate[at], found.token_ids[at]):
        served = " (served)" * (token == found.token_ids[at])
        table.add_row(_name(found, token) + served, *(_value(row, token) for row in rows.values()))
    console.print(table, "")
