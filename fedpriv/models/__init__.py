"""Networks, and the losses and scores of the tasks they are trained on."""

from collections.abc import Mapping
from typing import Any

from fedpriv.core.checks import one_of, require
from fedpriv.core.parts import Registry
from fedpriv.models.base import ModelSpec
from fedpriv.models.custom import Custom

__all__ = ["MODELS", "ModelSpec", "model_from_config", "on_device"]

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
_SOURCE_KEYS = {"pretrained": "backbone", "checkpoint": "path"}
"""For the models that read files, or download them: the key that says which."""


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


def on_device(
    values: Mapping[str, Any], *, backbone: str | None = None, target: str | None = None
) -> dict[str, Any]:
    """A server's model settings, made safe to build: they name no file, download or code of its choosing.

    `backbone` is the folder, file or name that the device's owner installed, and `target` the import path of
    the network that the owner allows. Building then checks the files against the server's `digest`.
    """
    safe, key = dict(values), _SOURCE_KEYS.get(str(values.get("name")))
    if values.get("name") == "custom" or values.get("_target_") is not None:
        require(
            target is not None,
            "The server trains a network that is not built in: install its code, and name it in the device's settings.",
        )
        safe["_target_"] = target
    if key is not None:
        require(
            backbone is not None,
            f"The server starts from pretrained weights, {str(values.get(key))[:200]!r}, and a device never fetches "
            "them at its word: install them, and name them in the device's settings.",
        )
        require(
            bool(values.get("digest")), "The server gave no model.digest to check the installed weights by."
        )
        safe[key] = backbone
    return safe
