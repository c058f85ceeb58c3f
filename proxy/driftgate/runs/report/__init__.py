"""Shows a run's results: as an HTML page (the live dashboard, or a report file) and as JUnit XML.

view      `View`, the snapshot of a run that a page is rendered from
stored    builds a `View` from the ledger, for `driftgate report`
notices   what the top of a page says besides the verdict
audits    loads audits, token by token; `turns` and `delivery` give their text
charts    computes the charts' coordinates
page      renders a `View` with the files in `templates/`; `wording` writes its numbers and text
junit     writes a verdict as JUnit XML
"""

from driftgate.runs.report.audits import Audit, look_up
from driftgate.runs.report.junit import write_junit
from driftgate.runs.report.page import (
    content_security_policy,
    render,
    render_template,
    require_page_path,
    write_page,
)
from driftgate.runs.report.stored import stored_view
from driftgate.runs.report.view import View

__all__ = [
    "Audit",
    "View",
    "content_security_policy",
    "look_up",
    "render",
    "render_template",
    "require_page_path",
    "stored_view",
    "write_junit",
    "write_page",
]
