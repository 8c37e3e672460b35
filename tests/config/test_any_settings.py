"""Whatever is asked for either runs to a finite model within its budget, or is refused before round one."""

import copy
import math
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedpriv.config.compose import flattened, groups
from fedpriv.core.errors import InputError, RunError
from fedpriv.planning.statement import forecast, runs_short
from fedpriv.runs.folder import Destination
from fedpriv.runs.run import Run
from tests.support import finish, values

TINY = ("data=synthetic", "data.test_examples=20", "data.features=4", "client=12", "rounds=2", "seed=0")
BASE = (*TINY, "runtime=inprocess", "privacy.noise_multiplier=4", "privacy.epsilon=50")
CHOICES = [
    f"{g}={name}"
    for g in ("privacy", "sampler", "clip", "noise", "spending", "secagg", "server", "train", "codec")
    for name in groups()[g]
]
ODD = [
    None,
    True,
    "text",
    [],
    [1],
    {"a": 1},
    -1,
    0,
    1,
    2,
    7,
    0.5,
    1e-300,
    1e-9,
    1e9,
    1e300,
    math.nan,
    math.inf,
]


def outcome(chosen):
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = Run.from_values(chosen, Destination(Path(folder)))
        except InputError as refusal:
            assert len(str(refusal).splitlines()) == 1 and not list(Path(folder).iterdir())
            return
        most = forecast(run.plan)
        runs_short(run.plan)
        try:
            finish(run)
        except RunError as failure:
            assert "overflowed" in str(failure)
        assert run.weights.isfinite().all()
        for spent, limit in zip(run.summary["guarantees"], most, strict=True):
            assert spent["epsilon"] <= limit.epsilon * (1 + 1e-9) < math.inf


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(choice=st.sampled_from(CHOICES), data=st.data())
def test_any_value_of_any_key(choice, data):
    chosen = copy.deepcopy(values(choice, base=BASE))
    keys = [key for key in flattened(chosen) if not key.startswith("runtime")]
    for key in data.draw(st.lists(st.sampled_from(keys), min_size=1, max_size=2)):
        group, _, name = key.rpartition(".")
        (chosen[group] if group else chosen)[name] = data.draw(st.sampled_from(ODD))
    outcome(chosen)
