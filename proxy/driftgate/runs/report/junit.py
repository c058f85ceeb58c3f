"""Writes a verdict as JUnit XML. An undecided verdict is an error, so that CI cannot take it for a pass."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from driftgate.core.config import ConfigError, printable
from driftgate.core.evidence import Record

_JUNIT_TAGS = {"fail": "failure", "violation": "failure", "pass": None, "clean": None}


def write_junit(path: Path, verdict: dict[str, Any], items: Iterable[Record] = ()) -> None:
    """One test case for the verdict, one for each slice, and one for each of the `items` of a comparison."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="driftgate")

    def add_case(group: str, name: str, result: str, message: str) -> None:
        element = SubElement(suite, "testcase", classname=f"driftgate.{group}", name=printable(name))
        if kind := _JUNIT_TAGS.get(result, "error"):
            SubElement(element, kind, type=result, message=printable(message))
        elif message:
            SubElement(element, "system-out").text = printable(message)

    add_case(
        "verdict", "verdict", verdict["verdict"], " ".join(each["message"] for each in verdict["reasons"])
    )
    for name, row in verdict.get("slices", {}).items():
        message = f"{row['violations']} violations in {row['audits']} audits"
        add_case("slices", name, "fail" if row["failed"] else "pass", message)
    for record in items:
        message = "; ".join(each.message for each in record.findings) or record.detail or record.reason or ""
        add_case("items", f"{record.source} {record.item}", record.outcome, message)
    suite.set("tests", str(len(suite)))
    for kind in ("failure", "error"):
        suite.set(f"{kind}s", str(len(suite.findall(f"testcase/{kind}"))))
    indent(root)
    try:
        ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from error
