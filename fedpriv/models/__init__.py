"""Networks, and the losses and scores of the tasks they are trained on."""

from collections.abc import Mapping
from typing import Any

from fedpriv.core.checks import one_of
from fedpriv.core.parts import Registry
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


def model_from_config(values: Mapping[str, Any]) -> ModelSpec:
    """A built-in model, or the user's own. The latter runs the code that `values` names, so trust them."""
    if isinstance(values, Mapping):
        if values.get("name") == "custom" or values.get("_target_") is not None:
            arguments = {key: value for key, value in values.items() if key not in ("name", "_target_")}
            return Custom(values.get("_target_"), arguments)
        one_of("model", values.get("name"), [*MODELS.classes, "custom"])
    return MODELS.build(values)
