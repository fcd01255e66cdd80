"""Backbones, as ordered named layers that exits can attach to."""

from dataclasses import dataclass

import timm
import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from edgeexit.cascade.networks.hub import create_timm_model
from edgeexit.errors import EdgeExitError, suggest_names

TIMM_NAMES = {
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "mobilenetv3-small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3-tiny": "mobilenetv3_small_075.lamb_in1k",
    "resnet18": "resnet18.a1_in1k",
}
CNN_FILTERS = {"cnn-1": ((32,), (64,)), "cnn-2": ((64,), (128,)), "cnn-3": ((16, 32), (64, 128))}
"""The BoF paper's networks: the convolutions before each of two poolings."""
RESNET_BLOCKS = {
    "small-resnet10": (1, 1, 1, 1),
    "small-resnet18": (2, 2, 2, 2),
    "small-resnet34": (3, 4, 6, 3),
}
"""The thesis's networks for small images: the blocks of each stage."""
_MAX_WIDTH = 4


@dataclass
class Backbone:
    layers: dict[str, nn.Module]
    mean: tuple[float, ...]
    """Of BGR or grey values from 0 to 1, as is `std`."""
    std: tuple[float, ...]
    credit: str

    @torch.no_grad()
    def output_channels(self, size: int) -> list[int]:
        """Return each layer's number of output channels."""
        features, channels = torch.zeros(1, len(self.mean), size, size), []
        for layer in self.layers.values():
            features = layer.eval()(features)
            channels.append(features.shape[1])
        return channels


def check_backbone(name: str) -> None:
    if name not in (names := [*TIMM_NAMES, *CNN_FILTERS, *RESNET_BLOCKS]):
        raise EdgeExitError(
            f"There is no backbone '{name}'. {suggest_names(name, names, len(names))}"
        )


def build_backbone(
    name: str, size: int, channels: int, pretrained: bool, width: float = 1.0
) -> Backbone:
    """Return a backbone for images of `size` pixels a side, with `width` times its channels."""
    check_backbone(name)
    if not 0 < width <= _MAX_WIDTH:
        raise EdgeExitError(f"The width is {width:g}. Give a number above 0, up to {_MAX_WIDTH}.")
    if name in CNN_FILTERS:
        return _build_cnn(name, size, channels, width)
    if name in RESNET_BLOCKS:
        return _build_small_resnet(name, channels, width)
    if channels != 3:
        raise EdgeExitError(f"{name} takes three channels. Grey images work with them too.")
    if pretrained and width != 1:
        raise EdgeExitError(f"{name} has no weights at width {width:g}. Set pretrained=False.")
    return _build_timm_backbone(TIMM_NAMES[name], pretrained, width)


def _build_cnn(name: str, size: int, channels: int, width: float) -> Backbone:
    layers: dict[str, nn.Module] = {}
    in_channels, side = channels, size
    for number, filters in enumerate(CNN_FILTERS[name], 1):
        block = nn.Sequential()
        for out_channels in (_scale_channels(count, width) for count in filters):
            # The paper has no norm. It speeds training, and folds away on export.
            conv = nn.Conv2d(in_channels, out_channels, 3, bias=False)
            block.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU()])
            in_channels, side = out_channels, side - 2
        layers[f"pool{number}"] = block.append(nn.MaxPool2d(2))
        side //= 2
    if side < 1:
        raise EdgeExitError(f"{size} pixels are too few for {name}. Use 28 or more.")
    hidden = _scale_channels(1024, width)
    layers["fc"] = nn.Sequential(
        nn.Flatten(),
        nn.Linear(in_channels * side * side, hidden),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Unflatten(1, (hidden, 1, 1)),
    )
    return _create_untrained_backbone(name, layers, channels, width)


def _build_small_resnet(name: str, channels: int, width: float) -> Backbone:
    model = ResNet(BasicBlock, RESNET_BLOCKS[name], num_classes=0)
    stem = nn.Sequential(nn.Conv2d(channels, 64, 3, padding=1, bias=False), model.bn1, nn.ReLU())
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    blocks[0] = nn.Sequential(stem, blocks[0])
    _rescale_network(nn.Sequential(*blocks), width)
    layers = {f"block{number}": block for number, block in enumerate(blocks, 1)}
    return _create_untrained_backbone(name, layers, channels, width)


def _create_untrained_backbone(
    name: str, layers: dict[str, nn.Module], channels: int, width: float
) -> Backbone:
    credit = f"{name}{_format_width(width)}, trained from scratch"
    return Backbone(layers, (0.5,) * channels, (0.25,) * channels, credit)


def _format_width(width: float) -> str:
    return "" if width == 1 else f" at width {width:g}"


def _scale_channels(channels: int, width: float) -> int:
    # With fewer than 8, torch's strided 1x1 convolution corrupts the heap on AVX2.
    return 8 * max(1, round(channels * width / 8))


def _rescale_network(network: nn.Module, width: float) -> None:
    """Give an untrained network `width` times its channels. Equal counts stay equal, for skips."""
    if width == 1:
        return
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    for conv in convolutions:
        conv.out_channels = _scale_channels(conv.out_channels, width)
        if conv is not convolutions[0]:
            conv.in_channels = _scale_channels(conv.in_channels, width)
        if conv.groups > 1:
            conv.groups = conv.in_channels
        shape = (conv.out_channels, conv.in_channels // conv.groups, *conv.kernel_size)
        conv.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(shape)))
        if conv.bias is not None:
            conv.bias = nn.Parameter(torch.zeros(conv.out_channels))
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            count = norm.num_features = _scale_channels(norm.num_features, width)
            # A residual block's last norm starts at zero, and the others at one.
            norm.weight = nn.Parameter(norm.weight.detach()[0].repeat(count))
            norm.bias = nn.Parameter(torch.zeros(count))
            norm.running_mean, norm.running_var = torch.zeros(count), torch.ones(count)


def _build_timm_backbone(name: str, pretrained: bool, width: float) -> Backbone:
    try:
        model: nn.Module = create_timm_model(name, pretrained=pretrained, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise EdgeExitError(
            f"Cannot download the weights of {name} ({type(error).__name__}). "
            "Connect to the internet once; they are then cached."
        ) from None
    _rescale_network(model, width)
    layers: dict[str, nn.Module] = {}
    for child_name, child in model.named_children():
        if child_name == "global_pool":
            break
        if child_name == "blocks":
            layers |= {f"blocks.{index}": block for index, block in child.named_children()}
        else:
            layers[child_name] = child
    # Reordering the stem's weights avoids a BGR to RGB conversion of every frame.
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem.weight.data = stem.weight.data.flip(1)
    settings = timm.get_pretrained_cfg(name)
    credit = f"timm's {name} ({settings.license})" if pretrained else f"timm's untrained {name}"
    return Backbone(layers, settings.mean[::-1], settings.std[::-1], credit + _format_width(width))


def move_to_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Move `module` to `device`, in the layout that its convolutions are fastest in."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
