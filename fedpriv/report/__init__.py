"""Pages that open offline, built from a folder's files alone. Nothing here loads torch.

A new page extends `templates/base.html`, draws with `figures.figure` and is written by `page.write_page`.
"""

from fedpriv.report.run import write_run_report

__all__ = ["write_run_report"]
