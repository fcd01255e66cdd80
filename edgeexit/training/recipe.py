"""Recipes: which network to build, and how to train it."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from edgeexit.errors import EdgeExitError
from edgeexit.training.augment import Augmentation
from edgeexit.training.backbones import RESNET_BLOCKS, TIMM_NAMES, check_backbone


@dataclass(frozen=True)
class Exit:
    after: str | None = None
    """The backbone's layer that it reads; None is the last."""
    head: str = "bof"
    """A name in `cascade.heads.POOLINGS`."""
    codewords: int = 64
    regions: int = 1
    """A side of the grid of histograms: above 1, the head is a Spatial BoF."""
    hierarchical: bool = True
    """Whether it also reads the histograms of all earlier exits."""
    weight: float = 1.0
    """Of its loss, against the other exits of its pass. At 0 only its head learns from it."""
    coarse: bool = False
    """Whether it distinguishes only the groups, and not the classes within one."""
    wanted: tuple[str, ...] = ()
    """Labels or groups whose images count double in its loss."""


class Framing(NamedTuple):
    size: int
    crop: float = 1.0
    """The central fraction of each side that is kept."""

    def __str__(self) -> str:
        return f"{self.size} px" + (f" on the central {self.crop:.0%}" if self.crop < 1 else "")


@dataclass(frozen=True)
class Pass:
    """One forward pass at one input size, through a separate copy of the backbone."""

    size: int
    epochs: float
    exits: tuple[Exit, ...] = (Exit(),)
    backbone: str | None = None
    """Overrides the recipe's."""
    optional: bool = False
    """Whether it is left out if, on the validation images, it saves no time."""
    framings: tuple[Framing, ...] = field(default=(), repr=False)
    """Other ways to run it once trained, to be chosen on the validation images. Like the fields
    below, they are not in the `repr`, which identifies the checkpoint before distillation."""
    distillation_epochs: float = field(default=0, repr=False)
    """Further epochs in which it imitates the recipe's last pass, at the sizes of `framings`."""
    replaceable: bool = field(default=False, repr=False)
    """If every pass is, `train` searches: frozen stages may replace them, and any may be last."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How any network is trained."""

    channels: Literal[1, 3] = 3
    learning_rate: float = 4e-4
    head_learning_rate: float = 5e-3
    weight_decay: float = 0.02
    label_smoothing: float = 0.1
    batch_size: int = 32
    fewest_steps: int = 120
    """A few images need more epochs than many."""
    class_size_power: float = 0.3
    """At 0.3, a class 20 times as large is drawn 2.5 times as often."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Recipe(Schedule):
    backbone: str
    """Of each pass that names none, and the teacher of all."""
    passes: tuple[Pass, ...]
    width: float = 1.0
    """Multiplies the backbone's channels. There are pretrained weights for 1 only."""
    pretrained: bool = True
    start: "Recipe | None" = None
    """Trained first. Each pass continues from its backbone, and from the exits that both have."""
    frozen: bool = False
    """Train the exit heads alone, on features that are computed once."""
    cached_views: int = 1
    """The number of augmentations of each image that are cached, within `cached_gb` of disk."""
    cached_gb: float = 1.0
    frozen_stride: int = 8
    """Pretrained layers up to this stride keep their weights. They take most of the time."""
    feature_loss: float = 3.0
    """The weight of the loss that pulls each pass's embedding towards the teacher's."""
    familiar_directions: int = 64
    """The principal directions of each exit's out-of-distribution score; 0 omits that score."""


def default_recipe(backbone: str | None = None, quick: bool = False) -> Recipe:
    """Return what `edgeexit train` uses. A `backbone` serves every pass, with no search."""
    if backbone is not None:
        check_backbone(backbone)
    if backbone is None or backbone in TIMM_NAMES:
        framings = tuple(
            Framing(size, crop) for size in (64, 80, 96, 128) for crop in (1, 0.85, 0.7)
        )
        first = Pass(96, 16, optional=True, framings=framings, distillation_epochs=12)
        framings = (Framing(128), Framing(128, 0.85), Framing(160, 0.85))
        last = Pass(160, 8, framings=framings)
        if backbone is None:
            if quick:  # With a frozen backbone, a 96 px pass is too uncertain to save time.
                first = replace(first, size=160, epochs=9, framings=())
            first = replace(first, backbone="mobilenetv3-small", replaceable=True)
            last = replace(last, replaceable=True)
        return Recipe(
            backbone=backbone or "mobilenetv3",
            passes=(first, last),
            frozen=quick,
            familiar_directions=128,
        )
    if quick:
        raise EdgeExitError(f"{backbone} has no pretrained weights to freeze. Leave out --quick.")
    exits: tuple[Exit, ...] = (
        Exit("pool1", codewords=16, regions=4),
        Exit("pool2", codewords=32, regions=2),
        Exit("fc", head="gap", hierarchical=False, weight=2),
    )
    if backbone in RESNET_BLOCKS:
        *ends, _ = accumulate(RESNET_BLOCKS[backbone])
        exits = (*(Exit(f"block{end}", regions=2) for end in ends), Exit(head="gap", weight=2))
    return without_pretraining(Recipe(backbone=backbone, passes=(Pass(32, 20, exits),)))


def without_pretraining(recipe: Recipe) -> Recipe:
    """Return `recipe` with the settings for a backbone that has no pretrained weights."""
    return replace(
        recipe,
        pretrained=False,
        learning_rate=2e-3,
        label_smoothing=0.0,
        batch_size=64,
        familiar_directions=32,
    )
