"""Shows a run's results: as an HTML page (the live dashboard, or a report file) and as JUnit XML.

view      `View`, the snapshot of a run that a page is rendered from
stored    builds a `View` from the ledger, for `driftgate report`
audits    loads the worst audits, token by token
charts    computes the charts' coordinates
page      renders a `View` with the files in `templates/`
junit     writes a verdict as JUnit XML
"""

from driftgate.runs.report.audits import Audit, look_up
from driftgate.runs.report.junit import write_junit
from driftgate.runs.report.page import content_security_policy, render, require_page_path, write_page
from driftgate.runs.report.stored import stored_view
from driftgate.runs.report.view import View

__all__ = [
    "Audit",
    "View",
    "content_security_policy",
    "look_up",
    "render",
    "require_page_path",
    "stored_view",
    "write_junit",
    "write_page",
]
