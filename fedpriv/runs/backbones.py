"""What a model that starts from files asks of the rest of a run: its tokenizer, its pixel scale, a caveat."""

import dataclasses

from fedpriv.core.errors import require
from fedpriv.data.base import DataRequest, FederatedData, ImageSource
from fedpriv.models.base import FromFiles, is_text
from fedpriv.planning.settings import Settings

_NOT_COVERED = (
    "The model starts from pretrained weights. Its pretraining data is not covered: the guarantee protects only "
    "what this run learns from the clients, and not anything about them that those weights already held."
)


def pinned(settings: Settings) -> Settings:
    if isinstance(settings.model, FromFiles):
        settings = settings.changed({f"model.{key}": value for key, value in settings.model.pinned().items()})
    scaled = hasattr(settings.model, "pixel_mean") and settings.data
    if isinstance(scaled, ImageSource) and (scale := scaled.pixel_scale()):
        return settings.filled({"model.pixel_mean": scale[0], "model.pixel_std": scale[1]})
    return settings


def with_tokenizer(settings: Settings, request: DataRequest) -> DataRequest:
    model = settings.model
    return (
        dataclasses.replace(request, tokenizer=model.tokenizer()) if isinstance(model, FromFiles) else request
    )


def require_own_tokens(settings: Settings, data: FederatedData) -> None:
    """On other ids a backbone would run without complaint, and read nonsense."""
    if settings.name("model") != "pretrained" or data.schema is None or not is_text(data.task):
        return
    assert isinstance(settings.model, FromFiles)
    tokenizer, name = settings.model.tokenizer(), f"model.backbone={settings.values['model']['backbone']}"
    require(
        tokenizer is not None,
        f"This data is text, and {name} has no tokenizer.json: save its tokenizer beside it, or choose a "
        "text model such as sentence-transformers/all-MiniLM-L6-v2.",
    )
    require(
        data.schema.get("tokenizer") == tokenizer,
        f"This data was not prepared by the tokenizer of {name}: give raw text, and as data.schema only "
        "the schema.json of a run with the same backbone.",
    )


def caveats(settings: Settings, data: FederatedData) -> tuple[str, ...]:
    needed = settings.name("model") in ("pretrained", "checkpoint") and _NOT_COVERED not in data.caveats
    return (*data.caveats, _NOT_COVERED) if needed else data.caveats
