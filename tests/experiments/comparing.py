"""Small comparisons for tests."""

import csv
import dataclasses

from fedpriv.cli.sweep import comparison_for
from fedpriv.experiments.comparison import compare

TINY = ("data=synthetic", "data.test_examples=300", "client=60", "cohort=10", "rounds=3", "runtime=inprocess")


class Log:
    """A follower that keeps the jobs which were really done."""

    def __init__(self):
        self.done, self.notes = [], []

    def note(self, text):
        self.notes.append(text)

    def stage(self, title, total):
        pass

    def skipped(self, count):
        pass

    def finished(self, job, problem):
        self.done.append(job)


def compared(folder, *arguments):
    """The results and the log, without a report for each run."""
    design, log = comparison_for([*TINY, *arguments])[0], Log()
    return compare(dataclasses.replace(design, run_reports=False), folder, log), log


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
