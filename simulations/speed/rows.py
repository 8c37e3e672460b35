"""The comparisons and their targets, by section."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from speed.workloads import Job

Results = Mapping[Job, Mapping[str, Any]]
HEADER = "| Workload | Comparison | Measured | Ratio | Target | Met |\n|---|---|---|---|---|---|"
_UNITS = {"ms": "ms", "mb": "MB"}


@dataclass(frozen=True)
class Row:
    """`top` divided by `bottom`, or `top` alone."""

    workload: str
    comparison: str
    top: Job
    bottom: Job | None = None
    least: float | None = None
    most: float | None = None
    quantity: str = "ms"

    @property
    def jobs(self) -> list[Job]:
        return [self.top] if self.bottom is None else [self.top, self.bottom]

    def markdown(self, results: Results) -> str:
        figures = [results.get(job, {}).get(self.quantity, math.nan) for job in self.jobs]
        unit = _UNITS[self.quantity]
        value = figures[0] / max(figures[1], 1e-9) if self.bottom else figures[0]
        measured = " / ".join(f"{figure:,.{1 if figure < 100 else 0}f}" for figure in figures) + f" {unit}"
        ratio, target, met = f"{value:.2f}×" if self.bottom else "", "", ""
        if limit := self.least or self.most:
            target = f"{'≥' if self.least else '≤'} {limit:,g}{'×' if self.bottom else f' {unit}'}"
            met = "yes" if (value >= limit if self.least else value <= limit) else "**no**"
        if any(map(math.isnan, figures)):
            measured, ratio, met = "not measured", "", ""
        return f"| {self.workload} | {self.comparison} | {measured} | {ratio} | {target} | {met} |"


def _against_pfl(workload: str, job: Job, least: float) -> Row:
    return Row(workload, "pfl / fedpriv", replace(job, side="pfl"), job, least=least)


def _against_peers(workload: str, job: Job, pfl: float, flower: float, floor: float) -> list[Row]:
    return [
        _against_pfl(workload, job, pfl),
        Row(workload, "Flower / fedpriv", replace(job, side="flower"), job, least=flower),
        Row(workload, "fedpriv / floor", job, replace(job, side="floor"), most=floor),
    ]


def _against_opacus(name: str, job: Job) -> list[Row]:
    workload, opacus = f"{name}, DP-SGD, batches of {job.batch_size}", replace(job, side="opacus")
    return [
        Row(workload, "Opacus / fedpriv", opacus, job, least=2),
        Row(workload, "memory, fedpriv / Opacus", job, opacus, most=1, quantity="mb"),
    ]


def _given(overrides: str) -> Job:
    return Job("fedpriv", overrides=overrides, standard=False)


def _synthetic(clients: int, cohort: int) -> Job:
    return _given(f"data=synthetic model=mlp secagg=none client={clients} cohort={cohort}")


_MLP, _CNN, _MILLION = Job("fedpriv", "mlp"), Job("fedpriv", "cnn"), _synthetic(10**6, 5000)
_BOTH = {"MLP": _MLP, "CNN": _CNN}
_CROWD, _SCALE = _synthetic(10**6, 50_000), "A million clients"
_RESNET, _UNTUNED = Job("fedpriv", "resnet", cohort=10), "ResNet-8, untuned, cohort 10"

SECTIONS: dict[str, list[Row]] = {
    "mlp": _against_peers("MLP", _MLP, pfl=4, flower=40, floor=2),
    "cnn": _against_peers("CNN", _CNN, pfl=2.5, flower=7, floor=1.5),
    "uneven": [
        _against_pfl(f"{name}, Dirichlet", replace(job, partition="dirichlet"), 2)
        for name, job in _BOTH.items()
    ],
    "untuned": [
        _against_pfl("LeNet-5, untuned", Job("fedpriv", "lenet"), 2),
        _against_pfl(_UNTUNED, _RESNET, 2),
        Row(_UNTUNED, "pfl / floor", replace(_RESNET, side="pfl"), replace(_RESNET, side="floor")),
        Row(
            _UNTUNED,
            "pfl / fedpriv on Ray",
            replace(_RESNET, side="pfl"),
            replace(_RESNET, overrides="runtime=ray"),
        ),
    ],
    "ray": [
        Row(name, "ray / inprocess", replace(job, overrides="runtime=ray"), job, most=1.3)
        for name, job in _BOTH.items()
    ],
    "secagg": [
        *(
            Row(name, "secagg=simulated / none", replace(job, overrides="secagg=simulated"), job)
            for name, job in _BOTH.items()
        ),
        Row("The default job", "secagg=simulated / none", _given(""), _given("secagg=none")),
        Row("The default job", "privacy=distributed, cohort 1,000", _given("privacy=distributed")),
    ],
    "dpsgd": [
        row
        for name, job in _BOTH.items()
        for shape in (job, replace(job, clients=50, cohort=5, batch_size=240))
        for row in _against_opacus(name, replace(shape, dpsgd=True))
    ],
    "scale": [
        Row(_SCALE, "peak memory, cohort 5,000", _MILLION, most=4000, quantity="mb"),
        Row(_SCALE, "cohort 5,000 / 500", _MILLION, _synthetic(10**6, 500), most=11),
        Row(_SCALE, "cohort 50,000 / 5,000", _CROWD, _MILLION, most=11),
        Row(_SCALE, "peak memory, cohort 50,000 / 5,000", _CROWD, _MILLION, quantity="mb"),
        Row(_SCALE, "ten million clients / one million", _synthetic(10**7, 5000), _MILLION, most=1.1),
    ],
}
