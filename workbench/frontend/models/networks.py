"""Networks by name, from torchvision, timm and the Hugging Face hub, with pretrained or random weights."""

import contextlib
import difflib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.common.errors import InputError, as_input_error

Built = tuple[nn.Module, list[torch.Tensor]]
RESCALING_IMAGES = 4
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Options:
    batch: int = 1
    input_size: int | None = None  # the side of an image; None for the network's own
    sequence_length: int = 128
    pretrained: bool = False

    def images(self, side: int) -> list[torch.Tensor]:
        return [torch.randn(self.batch, 3, self.input_size or side, self.input_size or side)]


class Tensors(nn.Module):
    """Wraps a network so that it takes and returns plain tensors. `forward(network, *inputs)` makes the call."""

    def __init__(self, network: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        # Its children become ours, so that layers and weights keep the names that users know.
        for name, child in network.named_children():
            self.add_module(name, child)
        for name, parameter in network.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        self._network, self._forward = [network], forward

    def train(self, mode: bool = True) -> "Tensors":
        self._network[0].train(mode)
        return super().train(mode)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._forward(self._network[0], *inputs)


def _perceptron(options: Options) -> Built:
    _random_weights_only("multilayer_perceptron", options)
    network = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
    return network, [torch.randn(options.batch, 784)]


def _random_weights_only(name: str, options: Options) -> None:
    if options.pretrained:
        raise InputError(f"pretrained: the Hugging Face hub has no weights for {name}; use a timm or hub name")


def _torchvision(name: str, options: Options) -> Built:
    import torchvision

    if options.pretrained and name in HUB_TWINS:
        return _timm(HUB_TWINS[name], options)
    _random_weights_only(name, options)
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        network = torchvision.models.get_model(name, weights_backbone=None)
        return Tensors(network, lambda network, image: network(image)["out"]), options.images(224)
    # The default initialisation of these two takes seconds, and `rescale_weights` makes it needless.
    extras = {"aux_logits": False, "init_weights": False} if name in ("inception_v3", "googlenet") else {}
    return torchvision.models.get_model(name, **extras), options.images(299 if name == "inception_v3" else 224)


def _ssdlite(options: Options) -> Built:
    import torchvision

    _random_weights_only("mobilenetv3_ssdlite", options)

    def backbone_and_heads(network: Any, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(network.head(list(network.backbone(image).values())).values())

    network = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    return Tensors(network, backbone_and_heads), options.images(320)


def _timm(name: str, options: Options) -> Built:
    import timm

    with as_input_error(f"model: timm cannot load {name!r}", Exception):
        network = timm.create_model(name, pretrained=options.pretrained)
    return network, options.images(network.pretrained_cfg["input_size"][-1])


def _transformer(name: str, options: Options, offline_config: str | None = None) -> Built:
    import transformers

    load = {"trust_remote_code": False}
    with as_input_error(f"model: cannot load {name!r} from the Hugging Face hub", Exception):
        if options.pretrained:
            network = transformers.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32, **load)
        elif offline_config:
            network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(offline_config))
        else:
            config = transformers.AutoConfig.from_pretrained(name, **load)
            network = transformers.AutoModel.from_config(config, dtype=torch.float32, **load)
    config = network.config
    config.use_cache = False
    if network.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        images = options.images(side if isinstance(side, int) else side[-1])
        return Tensors(network, lambda network, image: network(image)[0]), images
    if network.main_input_name != "input_ids":
        raise InputError(f"model: {name} takes {network.main_input_name}; export it to a .pt2 file with example inputs")
    if options.sequence_length > (most := getattr(config, "max_position_embeddings", options.sequence_length)):
        raise InputError(f"sequence_length: {name} takes at most {most} tokens, got {options.sequence_length}")

    def hidden_states(network: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        decoder = (
            {"decoder_input_ids": tokens, "decoder_attention_mask": mask} if network.config.is_encoder_decoder else {}
        )
        return network(input_ids=tokens, attention_mask=mask, **decoder)[0]

    tokens = torch.randint(config.vocab_size, (options.batch, options.sequence_length))
    return Tensors(network, hidden_states), [tokens, torch.ones_like(tokens)]


# torchvision keeps its weights elsewhere; timm has the same architectures on the hub.
HUB_TWINS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
}
ALIASES = {
    "resnet50-torch": "resnet50",
    "mobilenet": "mobilenetv1",
    "mobilenetv2": "mobilenet_v2",
    "inceptionv3": "inception_v3",
    "deeplabv3": "deeplabv3_mobilenet_v3_large",
}
NAMED: dict[str, Callable[[Options], Built]] = {
    "multilayer_perceptron": _perceptron,
    "mobilenetv1": lambda options: _timm("mobilenetv1_100", options),
    "mobilenetv3_ssdlite": _ssdlite,
    "bert": lambda options: _transformer("google-bert/bert-base-uncased", options, "bert"),
    "gpt2": lambda options: _transformer("openai-community/gpt2", options, "gpt2"),
}


def builder_of(name: str) -> Callable[[Options], Built]:
    """Find the function that builds a network. Each model library is slow to import, so it is imported if needed."""
    name = ALIASES.get(name, name)
    if name in NAMED:
        return NAMED[name]
    from torchvision import models

    in_torchvision = models.list_models(models) + models.list_models(models.segmentation)
    if name in in_torchvision:
        return functools.partial(_torchvision, name)
    import timm

    if name.startswith("timm/") or timm.is_model(name):
        return functools.partial(_timm, name.removeprefix("timm/"))
    if "/" in name:
        return functools.partial(_transformer, name)
    nearest = difflib.get_close_matches(
        name, sorted({*NAMED, *ALIASES, *in_torchvision, *timm.list_models()}), cutoff=0
    )
    raise InputError(
        f"model: unknown name {name!r}; nearest: {', '.join(nearest)}. "
        "A Hugging Face name needs its owner, as in distilbert/distilgpt2."
    )


@torch.no_grad()
def rescale_weights(network: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Make random weights act like trained ones. A fresh network often outputs zero, or has dead branches."""
    network.eval()
    for name, parameter in network.named_parameters():
        if parameter.abs().max() < 1e-3:  # a zero bias, a zeroed scale or a tiny layer scale
            is_scale = parameter.squeeze().ndim == 1 and not name.endswith("bias")
            parameter.uniform_(0.1, 0.5) if is_scale else parameter.normal_(std=0.02)
    if not inputs[0].is_floating_point():
        return

    def set_statistics(norm: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        # Removing the true mean would make a deep random network amplify rounding errors, which trained ones
        # do not. So the mean is small and random, and the variance has a floor.
        values = arguments[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(0.1 * values.std(1) * torch.randn(len(values)))
        variance = (values - norm.running_mean[:, None]).square().mean(1)
        norm.running_var.copy_(variance + 0.1 * variance.mean())

    def set_scale(layer: nn.Module, _: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        scale = 1 / output.square().mean().sqrt().clamp(min=1e-12)
        layer.weight *= scale
        if layer.bias is not None:
            layer.bias *= scale
        return output * scale

    with contextlib.ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, BATCH_NORMS) and layer.track_running_stats:
                hooks.enter_context(layer.register_forward_pre_hook(set_statistics))
            elif isinstance(layer, CONVOLUTIONS):
                if layer.bias is not None:
                    layer.bias.normal_(std=0.1 * float(layer.weight.flatten(1).norm(dim=1).mean()))
                hooks.enter_context(layer.register_forward_hook(set_scale))
        network(*(torch.randn(RESCALING_IMAGES, *tensor.shape[1:]) for tensor in inputs))
