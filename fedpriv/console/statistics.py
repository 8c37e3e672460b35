"""What a person sees of `fedpriv stats`: the plan, the steps and the findings."""

from collections.abc import Mapping
from typing import Any

from fedpriv.console.display import Display, notices, privacy_rows, summary_notices
from fedpriv.data.statistics import lines
from fedpriv.runs import folder as files


class StatisticsDisplay(Display):
    def plan(self) -> None:
        words = self._run.job.statement(self._run.facts)
        rows = [*self._news(), *self._forecast("At most", words), ("Trust", [words.trust])]
        self._table("Plan", [*rows, ("Note", notices(words.warnings, words.scope.not_covered))])

    def started(self, description: str) -> None:
        self._table(None, [("Phase", [f"{self._run.phase.name}: {description}"])])

    def round(self, metrics: Mapping[str, Any]) -> None:
        pass

    def _summary(self, summary: Mapping[str, Any]) -> None:
        folder, found = self._run.folder, self._run.folder.read(files.STATISTICS)
        self._console.print()
        self._table(
            "Completed. Ranges are 95% intervals."
            if found
            else f"Stopped. Continue with resume={folder.path}",
            [
                ("Found", lines(found) if found else []),
                *privacy_rows(summary),
                ("Note", summary_notices(summary)),
                (
                    "Schema",
                    [f"give data.schema={folder.path / files.SCHEMA} to a later run"] if found else [],
                ),
            ],
        )
