"""Networks, and the losses and scores of the tasks they are trained on."""

from collections.abc import Mapping
from typing import Any

from fedpriv.core.components import Registry
from fedpriv.core.errors import one_of
from fedpriv.models.base import ModelSpec
from fedpriv.models.custom import Custom

__all__ = ["MODELS", "ModelSpec", "model_from_config"]

MODELS: Registry[ModelSpec] = Registry(
    "model",
    {
        "auto": "fedpriv.models.auto:Auto",
        "linear": "fedpriv.models.basic:Linear",
        "mlp": "fedpriv.models.basic:Mlp",
        "cnn": "fedpriv.models.basic:Cnn",
        "resnet": "fedpriv.models.resnet:ResNet",
        "vit": "fedpriv.models.transformer:Vit",
        "transformer": "fedpriv.models.transformer:Transformer",
        "lstm": "fedpriv.models.lstm:Lstm",
        "bag": "fedpriv.models.embeddings:Bag",
        "recommender": "fedpriv.models.embeddings:Recommender",
    },
)
"""The built-in models. Building from it never imports code that a config names."""

_WITH_FIXED_FEATURES: Registry[ModelSpec] = Registry(
    "model",
    {
        "scatter": "fedpriv.models.scatter:Scatter",
        "pretrained": "fedpriv.models.pretrained.backbone:Pretrained",
        "checkpoint": "fedpriv.models.pretrained.checkpoint:Checkpoint",
    },
)


def model_from_config(values: Mapping[str, Any]) -> ModelSpec:
    """A built-in model, or the user's own. It runs the code and reads the files that `values` name, so trust them."""
    if isinstance(values, Mapping):
        if str(values.get("name")) in _WITH_FIXED_FEATURES.classes:
            return _WITH_FIXED_FEATURES.build(values)
        if values.get("name") == "custom" or values.get("_target_") is not None:
            arguments = {key: value for key, value in values.items() if key not in ("name", "_target_")}
            return Custom(values.get("_target_"), arguments)
        one_of("model", values.get("name"), [*MODELS.classes, *_WITH_FIXED_FEATURES.classes, "custom"])
    return MODELS.build(values)
