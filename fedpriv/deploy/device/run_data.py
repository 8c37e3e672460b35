"""A device's examples for each phase of one run.

A failure to read them would tell the server, which chooses the schema and the columns, something of the data at no
charge. So a device that cannot read its data answers, and is charged, as one that has none.
"""

import logging
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fedpriv.data.base import Examples
from fedpriv.data.lazy import varies
from fedpriv.data.local_hold_out import held_out_mask, taken
from fedpriv.deploy.device.admission import AdmittedRun, Installed
from fedpriv.deploy.device.own_data import read_records
from fedpriv.runs.workload import Workload

_log = logging.getLogger("fedpriv")


class RunData:
    def __init__(self, admitted: AdmittedRun, installed: Installed) -> None:
        self._admitted, self._installed = admitted, installed
        self._workloads = {load.example[0].shape[1:]: load for load in reversed(admitted.workloads)}

    def examples(self, phase: int) -> Examples:
        job = self._admitted.job
        if job.specs[phase].reads_records:
            return self._records
        return self._sides[job.phases[phase].held_out]

    def workload(self, examples: Examples) -> Workload:
        """The one whose model takes examples of this shape."""
        return self._workloads.get(getattr(examples.x, "shape", ())[1:], self._admitted.workloads[0])

    @property
    def nothing(self) -> Examples:
        x, y = self._admitted.workloads[0].example
        return Examples(x[:0], y[:0])

    @cached_property
    def _records(self) -> Examples:
        return self._or_nothing(
            lambda: read_records(self._installed.settings["data"], self._admitted.columns)
        )

    @cached_property
    def _sides(self) -> tuple[Examples, Examples]:
        """Those that train, and those held out."""
        examples, settings = self._or_nothing(self._encoded), self._admitted.job.plan.settings
        if not (share := settings.values.get("local_hold_out")) or not len(examples.y):
            return examples, self.nothing
        held = held_out_mask(examples, share, settings.top.public_seed or 0)
        return taken(examples, np.flatnonzero(~held)), taken(examples, np.flatnonzero(held))

    def _encoded(self) -> Examples:
        examples = self._installed.read(self._admitted.schema)
        if (shape := examples.x.shape[1:]) not in self._workloads and not varies(examples.x):
            raise ValueError(f"its examples have shape {shape}, and the run's {self.nothing.x.shape[1:]}")
        return examples

    def _or_nothing(self, read: Callable[[], Examples]) -> Examples:
        try:
            return read()
        except Exception as error:
            _log.error(
                "This device's data cannot be read for this run: %s It will answer, and be charged, as a device "
                "with no data. Stop it to mend that.",
                f"{str(error).rstrip('.')}.",
            )
            return self.nothing
