"""Makes random weights behave like trained ones, so that a check can see every layer."""

from collections.abc import Sequence

import torch
from torch import nn

CALIBRATION_IMAGES = 4
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@torch.no_grad()
def calibrate(network: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Rescale the weights in place. A fresh network often outputs zero, ignores its input, or has dead branches."""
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

    modules = list(network.modules())
    for layer in modules:
        if isinstance(layer, CONVOLUTIONS) and layer.bias is not None:
            layer.bias.normal_(std=0.1 * float(layer.weight.flatten(1).norm(dim=1).mean()))
    hooks = [
        part.register_forward_pre_hook(set_statistics)
        for part in modules
        if isinstance(part, BATCH_NORMS) and part.track_running_stats
    ]
    hooks += [part.register_forward_hook(set_scale) for part in modules if isinstance(part, CONVOLUTIONS)]
    network(*(torch.randn(CALIBRATION_IMAGES, *tensor.shape[1:]) for tensor in inputs))
    for hook in hooks:
        hook.remove()
