"""Hugging Face data sets, remote or on disk, split by fedpriv's partitions or Flower Datasets' own."""

import inspect
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from fedpriv.core.bounds import Positive
from fedpriv.core.errors import InputError, one_of, require
from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import Partition
from fedpriv.data.files import check_size, existing, files_under, optional_library
from fedpriv.data.partitions import NaturalOrDirichlet
from fedpriv.data.preprocessing.infer import TaskChoice, TextLength, TokenChoice, VocabularySize
from fedpriv.data.preprocessing.records import Records, objects, reshaped
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.sources.file_source import FileSource
from fedpriv.data.sources.images import PIXEL_MEAN, PIXEL_STD, ImageSize, empty_images, pixel_scale, pixels

PartitionerName = Literal[
    "DirichletPartitioner",
    "DistributionPartitioner",
    "ExponentialPartitioner",
    "IidPartitioner",
    "InnerDirichletPartitioner",
    "LinearPartitioner",
    "PathologicalPartitioner",
    "ShardPartitioner",
    "SizePartitioner",
    "SquarePartitioner",
]
"""Those that assign whole rows by label or by size. `data.user` does the work of the natural-id ones."""
_USUAL_COLUMNS = {
    "features": ("image", "img", "text", "sentence", "x"),
    "label": ("label", "fine_label", "character", "y"),
    "user": ("writer_id", "user_id", "user", "client_id", "speaker_id", "character_id"),
}


@dataclass(frozen=True)
class Hub(FileSource):
    """Only `dataset` reaches the network. `path` reads Parquet files or a `save_to_disk` folder."""

    name: ClassVar[str] = "hub"

    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    test_split: str | None = "test"
    features: str | None = None
    label: str | None = None
    user: str | None = None
    partitioner: PartitionerName | None = None
    partitioner_args: dict[str, Any] = field(default_factory=dict)
    task: TaskChoice = "auto"
    size: ImageSize | None = None
    mean: float | None = None
    std: Positive | None = None
    tokens: TokenChoice = "auto"
    length: TextLength = 64
    vocabulary_size: VocabularySize = 2000

    def pixel_scale(self) -> tuple[float, float] | None:
        return pixel_scale(
            self.own_schema(), PIXEL_MEAN if self.mean is None else self.mean, self.std or PIXEL_STD
        )

    def partition(self, requested: Partition) -> Partition:
        if self.partitioner is None:
            return requested
        require(
            isinstance(requested, NaturalOrDirichlet),
            "data.partitioner and partition both make clients: set only one.",
        )
        return FlowerPartition(self.partitioner, self.partitioner_args)

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        splits = self._splits
        one_of("data.split", self.split, list(splits))
        return self._from_dataset(splits[self.split], splits[self.split], schema, labelled)

    def bundled_test_records(self, schema: Schema | None) -> Records | None:
        splits = self._splits
        if self.test_split is None or (self.test_split == "test" and "test" not in splits):
            return None
        one_of("data.test_split", self.test_split, [name for name in splits if name != self.split])
        return self._from_dataset(splits[self.test_split], splits[self.split], schema, True)

    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        name = self.test_split or "test"
        splits = _local_splits(path, (name,), name)
        one_of("data.test_split", name, list(splits))
        return self._from_dataset(splits[name], self._splits[self.split], schema, labelled)

    @cached_property
    def _splits(self) -> Any:
        require(
            bool(self.dataset) != bool(self.path),
            "data=hub needs either data.dataset (a name such as ylecun/mnist) or data.path (local files).",
        )
        if self.path:
            named = [name for name in (self.split, self.test_split) if name]
            return _local_splits(existing("data.path", self.path), tuple(named), self.split)
        datasets = optional_library("datasets", "hub")
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            return datasets.load_dataset(self.dataset, self.subset)
        except Exception as error:
            raise InputError(
                f"data.dataset={self.dataset} could not be loaded ({error}): check the name, data.subset and "
                "the connection, or give local files as data.path."
            ) from error

    def _from_dataset(self, dataset: Any, training: Any, schema: Schema | None, labelled: bool) -> Records:
        require(
            len(dataset) > 0, "A split of the data set has no rows: check data.split and data.test_split."
        )
        features = self._column(dataset, "features")
        if features is None:
            raise InputError(f"data.features is missing: choose one of {', '.join(dataset.column_names)}.")
        is_image = type(dataset.features[features]).__name__ == "Image"
        inputs = self._images(dataset, training, features, schema) if is_image else _inputs(dataset, features)
        if not labelled:
            return Records(inputs)
        task = self.task if schema is None else schema.task
        label = None if task in ("next_token", "reconstruction") else self._column(dataset, "label")
        user = self._column(dataset, "user")
        labels, classes = (None, ()) if label is None else _labels(dataset, label, task)
        users = None if user is None else objects(dataset.data.column(user).to_pylist())
        note = f"Columns: inputs {features}, labels {label or '(none)'}, users {user or '(none)'}."
        return Records(inputs, labels, users, (note,), classes, (PIXEL_MEAN, PIXEL_STD) if is_image else None)

    def _column(self, dataset: Any, role: str) -> str | None:
        chosen: str | None = getattr(self, role)
        one_of(f"data.{role}", chosen, dataset.column_names)
        return chosen or next((name for name in _USUAL_COLUMNS[role] if name in dataset.column_names), None)

    def _images(self, dataset: Any, training: Any, column: str, schema: Schema | None) -> np.ndarray:
        """In the schema's shape, or else that of the first training image."""
        optional_library("PIL.Image", "hub")
        try:
            if schema is None:
                first = training[0][column]
                channels = 1 if first.mode in ("1", "L", "LA", "I", "I;16") else 3
                shape: tuple[int, ...] = (channels, self.size or first.height, self.size or first.width)
            else:
                shape = schema.input_shape
            x = empty_images(len(dataset), shape)
            for row, record in enumerate(dataset.select_columns(column)):
                x[row] = pixels(record[column], shape)
        except (OSError, AttributeError) as error:
            raise InputError(
                f"An image in column {column} is missing or damaged ({error}): remove it."
            ) from None
        return x


@dataclass(frozen=True)
class FlowerPartition:
    """A Flower Datasets partitioner as a `Partition`. Rows that it leaves out go to nobody."""

    partitioner: str
    arguments: dict[str, Any]

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        datasets = optional_library("datasets", "hub")
        kind = getattr(optional_library("flwr_datasets.partitioner", "hub"), self.partitioner)
        supplied = {"num_partitions": population, "partition_by": "label", "seed": stream.seed() % 2**32}
        arguments = dict(self.arguments)
        if "distribution_array" in arguments:
            arguments["distribution_array"] = np.array(arguments["distribution_array"])
        arguments |= {
            key: supplied[key] for key in supplied.keys() & inspect.signature(kind).parameters.keys()
        }
        rows = stream.generator().permutation(len(labels))  # the size partitioners cut the rows in order
        try:
            with warnings.catch_warnings(action="ignore"):
                partitioner = kind(**arguments)
                partitioner.dataset = datasets.Dataset.from_dict({"row": rows, "label": labels[rows]})
                count = partitioner.num_partitions
                shares = [
                    partitioner.load_partition(client).with_format("arrow")[:] for client in range(count)
                ]
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"data.partitioner={self.partitioner} failed ({error}): check data.partitioner_args."
            ) from error
        require(
            count == population, f"data.partitioner_args describes {count:,} clients: set client={count}."
        )
        owners = np.full(len(labels), -1)
        for client, share in enumerate(shares):
            owners[share["row"].to_numpy()] = client
        require(
            owners.max() >= 0, f"data.partitioner={self.partitioner} left every client empty: lower client."
        )
        return owners


def _local_splits(path: Path, names: tuple[str, ...], default: str) -> dict[str, Any]:
    """Parquet files go to the split that starts their name or is their folder's, or else all to `default`."""
    datasets = optional_library("datasets", "hub")
    parquet = optional_library("pyarrow.parquet", "hub")
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(str(path))
            return dict(saved) if isinstance(saved, dict) else {default: saved}
        files = files_under(path, "*.parquet")
        require(bool(files), f"{path} holds neither Parquet files nor a save_to_disk folder: check the path.")
        named = {
            name: [f for f in files if f != path and (f.name.startswith(name) or f.parent.name == name)]
            for name in names
        }
        groups = {name: found for name, found in named.items() if found} or {default: files}
        check_size(sum(file.stat().st_size for found in groups.values() for file in found))
        return {
            name: datasets.Dataset(parquet.read_table(found, partitioning=None))
            for name, found in groups.items()
        }
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({error}): give Parquet files or a save_to_disk folder."
        ) from None


def _inputs(dataset: Any, column: str) -> np.ndarray | list[str]:
    check_size(dataset.data.column(column).nbytes)
    if getattr(dataset.features[column], "dtype", None) in ("string", "large_string"):
        return [text or "" for text in dataset.data.column(column).to_pylist()]
    try:
        return reshaped(
            np.asarray(dataset.with_format("numpy", columns=[column])[:][column], np.float32), None
        )
    except (TypeError, ValueError):
        raise InputError(
            f"data.features={column} is not images, texts or arrays of one shape: change it."
        ) from None


def _label_rows(
    values: list[Any], feature: Any, column: str, task: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Lists of declared classes become rows of 0 and 1. Other lists are numbers of one shape."""
    names = tuple(getattr(getattr(feature, "feature", None), "names", ()))
    several = f"data.label={column} holds several values a row"
    require(
        task == "multi_label" or (task in ("regression", "survival", "segmentation") and not names),
        f"{several}: set data.task=multi_label, regression, survival or segmentation, or choose a column of "
        "classes or numbers.",
    )
    try:
        if not names:
            return np.array(values, np.float32), ()
        rows = np.zeros((len(values), len(names)), np.float32)
        for row, classes in zip(rows, values, strict=True):
            if classes is None or min(classes, default=0) < 0:
                row[:] = np.nan
            else:
                row[classes] = 1
    except (TypeError, ValueError, IndexError):
        raise InputError(f"{several}, and they are not numbers of one shape: choose another.") from None
    return rows, names


def _labels(dataset: Any, column: str, task: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels, and the classes if the column declares them. There, −1 means no label."""
    values = dataset.data.column(column).to_pylist()
    if any(isinstance(value, list | dict) for value in values):
        return _label_rows(values, dataset.features[column], column, task)
    classes = tuple(getattr(dataset.features[column], "names", ()))
    if classes:
        values = [None if value is None or value < 0 else classes[value] for value in values]
    return objects(values), classes
