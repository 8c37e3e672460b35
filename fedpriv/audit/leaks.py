"""The leak check: plant rare strings and huge values in a few users, run, and search what the run hands out.

A string shows if its spelling is in a file. A huge value shows in any number that is far larger than the data
could otherwise give: a scale, a bound or a score. A hash bucket is no trace, since it is reported with noise.
"""

import io
import json
import re
import string
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from fedpriv.audit import export
from fedpriv.audit.planting import Mark, Planter, planter_for
from fedpriv.audit.runs import NotApplicable, Subject
from fedpriv.core.errors import FedprivError
from fedpriv.data.sources.file_source import FileSource
from fedpriv.planning.settings import Settings
from fedpriv.report import write_run_report
from fedpriv.report.tensorboard import logged
from fedpriv.runs import folder as files
from fedpriv.runs.folder import Destination
from fedpriv.runs.staged import plan_run
from fedpriv.runs.workload import data_request
from fedpriv.runtimes import RUNTIMES
from fedpriv.runtimes.base import Unwatched

STRING, VALUE = "a rare string", "a huge value"
_CANDIDATES = 64
"""Records that are marked at first, to learn which of them train and which are held out."""
_FIRST_LETTER = 0x16A0  # runes
_DECIMAL = re.compile(r"(?<![\w.])\d+(?:\.\d+(?:e\+?\d+)?|e\+\d+)(?![\w.])")
_ADMITTED_BY = {"schema": ("schema", "inferred"), "scores": ("schema", "inferred", "scores")}
"""The words by which a sentence of `not_covered` owns to a trace. A scale shows in the scores as well."""


def check(subject: Subject) -> dict[str, Any]:
    """One more training run, on a copy of the data. The copy and the run are deleted with the audit's folder."""
    planter, copy = planter_for(subject.asked), subject.scratch / "planted data"
    try:
        marks, sides = _chosen(subject.asked, planter, copy, subject.generator("leaks"))
        settings = subject.whole.changed(planter.write(copy, marks))
        run = plan_run(settings.values, Destination(subject.scratch / "planted run"))
        subject.announce("planted strings and values")
        with run, logged(run, Unwatched()) as watcher:
            RUNTIMES.build(settings.values["runtime"]).execute(run, watcher)
    except FedprivError as error:
        subject.tell(f"The planted copy did not run: {error}")  # it may quote cells, so it is never stored
        raise NotApplicable("The configuration did not run on the planted copy of the data.") from None
    write_run_report(run.folder.path)
    guarantees = run.summary["guarantees"]
    not_covered = guarantees[0]["not_covered"] if guarantees else []
    contents = dict(handed_out(run.folder.path))
    found = traces(contents, list(marks.values()), planter.ordinary, _given(settings))
    for trace in found:
        trace["declared"] = not guarantees or _admitted(trace, not_covered)
    return {
        **sides,
        "searched": sorted(contents),
        "traces": found,
        "not_covered": not_covered,
        "undeclared": not all(trace["declared"] for trace in found),
    }


def handed_out(folder: Path) -> Iterator[tuple[str, str]]:
    """The text of each file that others may read, and of each file of the export. Of a model, its metadata."""
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or not path.stat().st_mode & 0o044 or not path.stat().st_size:
            continue
        if path.suffix == ".safetensors":
            with safe_open(path, "np") as file:
                text = json.dumps([file.metadata(), file.keys()])
        else:
            text = path.read_bytes().decode(errors="replace")
        yield path.relative_to(folder).as_posix(), text
    with zipfile.ZipFile(io.BytesIO(export.bundle(folder, None))) as archive:
        yield from ((f"export: {name}", archive.read(name).decode()) for name in archive.namelist())


def traces(
    contents: Mapping[str, str], marks: Sequence[Mark], ordinary: float, given: str = ""
) -> list[dict[str, Any]]:
    """The files that hold a trace, and of which kind. What is in the text `given` by the user is none."""
    letters = [form for mark in marks for form in (mark.letter, json.dumps(mark.letter)[1:-1])]
    spellings = [text for text in (*(mark.word for mark in marks), *letters) if text not in given]
    known, found = {float(number) for number in _DECIMAL.findall(given)}, []
    for name, text in contents.items():
        folded = text.lower()
        if any(spelling in folded for spelling in spellings):
            found.append({"file": name, "of": STRING})
        numbers = {float(number) for number in _DECIMAL.findall(folded)} - known
        if max(numbers, default=0) >= ordinary or any(str(mark.value) in text for mark in marks):
            found.append({"file": name, "of": VALUE})
    return found


def _chosen(
    settings: Settings, planter: Planter, copy: Path, generator: np.random.Generator
) -> tuple[dict[int, Mark], dict[str, int]]:
    """Marks for two records that train and two that are held out, and how many there are of each.

    So few cannot pass a threshold for frequent values. A record's side follows from its own user or its own
    content, so it stays as it is when the other candidates lose their marks.
    """
    marks = {}
    for index, record in enumerate(generator.permutation(planter.records)[:_CANDIDATES].tolist()):
        word = "zq" + "".join(generator.choice(list(string.ascii_lowercase), 12))
        value = int(planter.ordinary) * int(generator.integers(10**6, 10**7)) + int(generator.integers(10**6))
        marks[record] = Mark(word, chr(_FIRST_LETTER + index), value, in_class=index % 2 == 0)
    planted = settings.changed(planter.write(copy, marks))
    assert isinstance(planted.data, FileSource)
    prepared = planted.data.prepare(data_request(planted))
    places, placement = planter.find(prepared.records, marks), prepared.placement
    kept, counts = dict[int, Mark](), {}
    for side, owners in (("trained", placement.trains_with), ("held_out", placement.scored_with)):
        one_of_each = {marks[record].in_class: record for record, at in places.items() if owners[at] >= 0}
        kept |= {record: marks[record] for record in one_of_each.values()}
        counts[side] = len(one_of_each)
    if not counts["trained"]:
        raise NotApplicable("None of the planted records was trained on: raise `client`, or leave it out.")
    return kept, counts


def _given(settings: Settings) -> str:
    """A bound that the user wrote may be as large as it likes."""
    source = settings.data
    schema = source.own_schema() if isinstance(source, FileSource) else None
    return json.dumps([settings.values, schema and schema.as_json()], ensure_ascii=False)


def _admitted(trace: Mapping[str, Any], not_covered: Sequence[str]) -> bool:
    in_scores = trace["of"] == VALUE and trace["file"] != files.SCHEMA
    words = _ADMITTED_BY["scores" if in_scores else "schema"]
    return any(word in line.lower() for line in not_covered for word in words)
