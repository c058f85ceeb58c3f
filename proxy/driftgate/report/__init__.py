"""A run's results as a page, live or in a file, and as JUnit XML.

view      what the page is drawn from, copied out of a fold
stored    the view of a run in the ledger
audits    the worst audits, token by token
charts    where each mark of a chart goes
page      the HTML, and its file
junit     JUnit XML
"""

from driftgate.report.audits import Audit, look_up
from driftgate.report.junit import write_junit
from driftgate.report.page import content_security_policy, render, require_page_path, write_page
from driftgate.report.stored import stored_view
from driftgate.report.view import View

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
