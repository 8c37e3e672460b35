"""The arguments of `fedpriv compare` → the design of a comparison."""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from fedpriv.config.compose import compose, groups, key_of
from fedpriv.core.checks import between
from fedpriv.core.errors import InputError, one_of, require
from fedpriv.experiments.arms import Arm
from fedpriv.experiments.comparison import Comparison
from fedpriv.experiments.space import Choice, Dimension, Search, Span
from fedpriv.runs.folder import fresh_path
from fedpriv.runtimes.ray.session import ray_installed

MAX_ARMS = 500
MAX_SEEDS = 1000
_SEEDS = 5
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"


def design_for(arguments: Sequence[str]) -> tuple[Comparison, Path]:
    for text in arguments:
        require(
            bool(re.fullmatch(r"[^-~=][^=]*=.+", text, re.DOTALL)),
            f"`{text}` is not a setting: write key=value, or key=a,b to compare several values.",
        )
    given = {key_of(text): text for text in arguments}
    require(
        "resume" not in given, "A comparison needs no resume=: run the same command with the same output."
    )
    own = {
        key: given.pop(key).partition("=")[2]
        for key in list(given)
        if key in ("seeds", "seed", "score", "tune", "output") or key.startswith("tune.")
    }
    output = compose([f"output={own['output']}"])["output"] if "output" in own else None
    folder = fresh_path() if output is None else Path(output).expanduser()
    seeds, search = _seeds(own.get("seeds"), own.get("seed")), _search(own, frozenset(given))
    shown = shlex.join(["fedpriv", "compare", *(text for text in arguments if key_of(text) != "output")])
    return Comparison(arms_for(list(given.values())), seeds, shown, own.get("score"), search), folder


def arms_for(overrides: Sequence[str]) -> list[Arm]:
    """An arm for each combination of the keys that have several values."""
    options = {key_of(text): _options(text) for text in overrides}
    count = math.prod(map(len, options.values()))
    require(
        count <= MAX_ARMS, f"This sweep has {count:,} arms, and the limit is {MAX_ARMS}: sweep fewer values."
    )
    arms = []
    for picks in itertools.product(*(found.items() for found in options.values())):
        labels = {key: label for key, (label, _) in zip(options, picks, strict=True) if len(options[key]) > 1}
        arms.append(arm_for(labels, [override for _, override in picks]))
    return arms


def arm_for(labels: Mapping[str, str], overrides: Sequence[str]) -> Arm:
    """Where Ray is not installed, the default runtime is `inprocess`."""
    if not ray_installed() and not any(key_of(text) == "runtime" for text in overrides):
        overrides = ["runtime=inprocess", *overrides]
    try:
        values = compose(overrides)
    except InputError as error:
        return Arm(labels, {}, refused=str(error))
    return Arm(labels, {key: value for key, value in values.items() if key not in ("output", "resume")})


def _options(text: str) -> dict[str, str]:
    """Each value's label, and the override that sets it."""
    head, key = text.partition("=")[0], key_of(text)
    parsed = _parsed(text)
    if parsed is None or not parsed.is_sweep_override():
        value = text.partition("=")[2]
        # Hydra's grammar has no letters beyond ASCII, which names of columns and files do.
        listed = parsed is None and not re.search(r"""[][{}()'"]""", value)
        values = value.split(",") if listed else [value]
    else:
        require(
            parsed.is_choice_sweep() or parsed.is_range_sweep(),
            f"{text} is not a list of values: write {key}=a,b, or search it with tune.{key}=LOW..HIGH.",
        )
        values = list(itertools.islice(parsed.sweep_string_iterator(), MAX_ARMS + 1))
    for value in values if key in groups() else ():
        one_of(key, None if value == "null" else value.strip("'\""), groups()[key])
    return {value.strip("'\""): f"{head}={value}" for value in values}


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        return None


def _seeds(seeds: str | None, seed: str | None) -> list[int]:
    """`seeds` is a count or a list. `seed` is the first of a count, or a list itself."""
    if seed is not None and "," in seed:
        require(seeds is None, f"seed={seed} and seeds={seeds} both choose the seeds: keep one.")
        seeds, seed = seed, None
    text, first = seeds or str(_SEEDS), "0" if seed in (None, "null") else str(seed)
    parts = [part.strip() for part in text.strip("[]").split(",")]
    require(
        all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts),
        f"seeds={text} is neither a count nor a list of whole numbers: write seeds=5 or seeds=11,12,13.",
    )
    require(
        bool(re.fullmatch(r"[0-9]{1,12}", first)), f"seed={first} must be a whole number of up to 12 digits."
    )
    if text.isdigit():
        between("seeds", int(text), 1, MAX_SEEDS)
        return list(range(int(first), int(first) + int(text)))
    listed = [int(part) for part in parts]
    require(seed is None, f"seed={seed} and seeds={text} both choose the seeds: keep one.")
    require(
        len(set(listed)) == len(listed),
        f"seeds={text} repeats a seed, which is no new evidence: list each once.",
    )
    require(len(listed) <= MAX_SEEDS, f"seeds lists more than {MAX_SEEDS:,}: use fewer.")
    return listed


def _search(own: Mapping[str, str], pinned: frozenset[str]) -> Search | None:
    dimensions = tuple(_dimension(key[5:], text) for key, text in own.items() if key.startswith("tune."))
    trials = own.get("tune", "0")
    require(
        bool(re.fullmatch(r"[0-9]{1,9}", trials)),
        f"tune={trials} must be the trials for each arm, such as tune=20.",
    )
    require(int(trials) > 0 or not dimensions, "tune.KEY needs a number of trials: add tune=20.")
    return Search(int(trials), dimensions, pinned) if int(trials) else None


def _dimension(key: str, text: str) -> Dimension:
    if ends := re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", text):
        low, high = (int(end) if end.lstrip("-").isdigit() else float(end) for end in ends.groups())
        require(math.isfinite(high - low), f"tune.{key}={text} has no end: give finite numbers.")
        return Span(key, low, high)
    parsed = _parsed(f"key=[{text}]")
    options: Any = parsed.value() if parsed else []
    require(len(options) > 1, f"tune.{key}={text} is no range: write LOW..HIGH, or choices such as 1,2,4.")
    return Choice((key,), tuple((option,) for option in options))
