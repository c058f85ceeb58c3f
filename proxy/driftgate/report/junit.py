"""A verdict as JUnit XML.

Whatever is not a pass shows as a failure or an error, so CI cannot take it for one.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from driftgate.config import ConfigError, printable
from driftgate.evidence import Record

_KINDS = {"fail": "failure", "violation": "failure", "pass": None, "clean": None}


def write_junit(path: Path, verdict: dict[str, Any], items: Iterable[Record] = ()) -> None:
    """One case for the verdict, one for each slice, and one for each of a fixed set's `items`."""
    suite = ElementTree.Element("testsuite", name="driftgate")

    def case(group: str, name: str, result: str, message: str) -> None:
        element = ElementTree.SubElement(
            suite, "testcase", classname=f"driftgate.{group}", name=printable(name)
        )
        if kind := _KINDS.get(result, "error"):
            ElementTree.SubElement(element, kind, type=result, message=printable(message))
        elif message:
            ElementTree.SubElement(element, "system-out").text = printable(message)

    case(
        "verdict", "verdict", verdict["verdict"], " ".join(reason["message"] for reason in verdict["reasons"])
    )
    for name, row in verdict.get("slices", {}).items():
        case(
            "slices",
            name,
            "fail" if row["failed"] else "pass",
            f"{row['violations']} violations in {row['audits']} audits",
        )
    for record in items:
        message = (
            "; ".join(finding.message for finding in record.findings) or record.detail or record.reason or ""
        )
        case("items", f"{record.source} {record.item}", record.outcome, message)
    suite.set("tests", str(len(suite)))
    for kind in ("failure", "error"):
        suite.set(f"{kind}s", str(len(suite.findall(f"testcase/{kind}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    try:
        ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error.strerror}") from error
