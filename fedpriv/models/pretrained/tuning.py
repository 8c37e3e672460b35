"""Which of a pretrained network's weights are trained: the last layer, low-rank adapters, or all."""

import json
import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from safetensors.torch import save
from torch import nn

from fedpriv.core.bounds import Positive
from fedpriv.core.errors import InputError, require
from fedpriv.models.base import ModelSpec, library

_ADAPTER = "default"


@dataclass(frozen=True, kw_only=True)
class Tuning(ModelSpec):
    """The settings that every model from a file has. LoRA is that of Hu et al. 2021."""

    tune: Literal["auto", "probe", "lora", "full"] = "auto"
    rank: Annotated[int, Interval(ge=1, le=1024)] = 8
    scale: Positive = 1.0
    targets: tuple[str, ...] = ()
    freeze_a: bool = False
    digest: str | None = None

    def require_digest(self, found: str, source: str) -> None:
        require(
            self.digest in (None, found),
            f"{source} does not hold the weights that the run began with (model.digest={self.digest}, and "
            f"these files give {found}): use the same files.",
        )

    def add_lora(self, network: nn.Module, usual: list[str], base: str | None = None) -> None:
        """In place; all else is frozen. `usual` are the targets where the settings name none."""
        peft = library("peft", "pretrained")
        targets = list(self.targets) or usual
        names = [name for name, layer in network.named_modules() if _adaptable(layer)]
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
        require(bool(targets), f"No layer is an obvious place for LoRA: set model.targets from {kinds}.")
        for target in targets:
            require(
                any(f".{name}".endswith(f".{target}") for name in names),
                f"model.targets names {target}, which is no layer that LoRA can adapt: choose from {kinds}.",
            )
        config = peft.LoraConfig(r=self.rank, lora_alpha=self.scale * self.rank, target_modules=targets)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers
                peft.inject_adapter_in_model(config, network, _ADAPTER)
        except ValueError as error:
            raise InputError(f"LoRA does not fit these layers ({error}): change model.targets.") from None
        config.base_model_name_or_path = base
        # A frozen A is never sent, so each device draws it: from the seed alone, whatever peft's version.
        generator = torch.Generator().manual_seed(torch.initial_seed())
        for name, weight in sorted(network.named_parameters(), key=lambda named: named[0]):
            if ".lora_A." in name:
                bound = weight[0].numel() ** -0.5
                nn.init.uniform_(weight, -bound, bound, generator)
            weight.requires_grad_(".lora_B." in name or (".lora_A." in name and not self.freeze_a))


def _adaptable(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) or type(layer).__name__ == "Conv1D"


def has_adapter(model: nn.Module) -> bool:
    return any("peft_config" in vars(layer) for layer in model.modules())


def adapter_files(model: nn.Module, about: str) -> dict[str, bytes]:
    """The folder that `peft.PeftModel.from_pretrained` reads, and beside it any trained head."""
    network: Any = next(layer for layer in model.modules() if "peft_config" in vars(layer))
    config = network.peft_config[_ADAPTER].to_dict() | {"inference_mode": True}
    if hasattr(network, "can_generate") and network.can_generate():
        config["task_type"] = "CAUSAL_LM"
    adapter = {
        f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}": weight.detach().contiguous()
        for name, weight in network.named_parameters()
        if ".lora_" in name
    }
    head = {
        name.removeprefix("head."): weight.detach().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad and ".lora_" not in name
    }
    metadata = {"format": "pt", "fedpriv": about}
    return {
        "adapter_config.json": json.dumps(config, indent=2, sort_keys=True, default=sorted).encode(),
        "adapter_model.safetensors": save(adapter, metadata),
    } | ({"head.safetensors": save(head, metadata)} if head else {})
