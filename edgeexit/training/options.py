"""Changing a recipe in the ways that `edgeexit train` offers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

import torch
from torch.utils.flop_counter import FlopCounterMode

from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.training.backbones import build_backbone
from edgeexit.training.recipe import Exit, Pass, Recipe, without_pretraining

Regime = Literal["joint", "pre-trained", "fine-tuned", "exits-only"]
_DEFAULT_EXIT_COUNT = 4
_SECOND_STAGE_EPOCH_FRACTION = 0.5


def adjust(
    recipe: Recipe,
    *,
    size: int | None = None,
    epochs: float | None = None,
    width: float = 1.0,
    exits: int | None = None,
    exit_weights: Sequence[float] = (),
    regime: Regime = "joint",
    coarse: int = 0,
    wanted: Sequence[str] = (),
) -> Recipe:
    """Return `recipe` with these options, which the training guide explains.

    `size`, `exits`, `exit_weights` and a `regime` apply to one pass, and so keep only the last.
    """
    is_reshaped = size or exits or exit_weights or regime != "joint"
    if is_reshaped or epochs or width != 1 or coarse or wanted:
        passes = tuple(replace(pass_recipe, replaceable=False) for pass_recipe in recipe.passes)
        recipe = replace(recipe, passes=passes)
    if regime not in (regimes := get_args(Regime)):
        raise EdgeExitError(f"There is no regime '{regime}'. {suggest_names(regime, regimes, 4)}")
    if recipe.frozen and (width != 1 or regime != "joint"):
        raise EdgeExitError(
            "A width or a regime needs the backbone to be trained. Leave out --quick."
        )
    if width != 1:
        recipe = replace(without_pretraining(recipe) if recipe.pretrained else recipe, width=width)
    if is_reshaped:
        pass_recipe = replace(
            recipe.passes[-1], size=size or recipe.passes[-1].size, optional=False, framings=()
        )
        has_enough = regime == "joint" or len(pass_recipe.exits) > 1
        count = exits or len(exit_weights) or (len(pass_recipe.exits) if has_enough else None)
        recipe = replace(recipe, passes=(_add_exits(recipe, pass_recipe, count, exit_weights),))
    if epochs is not None:
        if not 0 < epochs < math.inf:
            raise EdgeExitError(f"epochs is {epochs:g}. Give a number above 0.")
        passes = tuple(
            replace(
                pass_recipe,
                epochs=epochs,
                distillation_epochs=min(epochs, pass_recipe.distillation_epochs),
            )
            for pass_recipe in recipe.passes
        )
        recipe = replace(recipe, passes=passes)
    if coarse or wanted:
        recipe = replace(recipe, passes=_set_objectives(recipe.passes, coarse, tuple(wanted)))
    return _apply_regime(recipe, regime)


class _LayerEnd(NamedTuple):
    layer: str
    flop_fraction: float
    """Of the backbone's operations."""
    side: int


def _add_exits(
    recipe: Recipe, pass_recipe: Pass, count: int | None, weights: Sequence[float]
) -> Pass:
    """Return `pass_recipe` with `count` exits at about equal distances. The last counts double."""
    if count != len(pass_recipe.exits):
        layer_ends = _list_layer_ends(recipe, pass_recipe)
        count = min(_DEFAULT_EXIT_COUNT, len(layer_ends) + 1) if count is None else count
        if not 1 <= count <= len(layer_ends) + 1:
            raise EdgeExitError(
                f"{pass_recipe.backbone or recipe.backbone} cannot have {count} exits. "
                f"Give 1 to {len(layer_ends) + 1}."
            )
        branches = []
        for index in range(1, count):
            eligible = layer_ends[: len(layer_ends) - (count - 1 - index)]
            nearest = min(eligible, key=lambda end: abs(end.flop_fraction - index / count))
            branches.append(Exit(nearest.layer, regions=min(2, nearest.side)))
            layer_ends = layer_ends[layer_ends.index(nearest) + 1 :]
        pass_recipe = replace(
            pass_recipe, exits=(*branches, replace(pass_recipe.exits[-1], weight=2))
        )
    if not weights:
        return pass_recipe
    if len(weights) != count:
        raise EdgeExitError(f"There are {len(weights)} weights for {count} exits. Give one each.")
    weighted = (replace(exit, weight=w) for exit, w in zip(pass_recipe.exits, weights, strict=True))
    return replace(pass_recipe, exits=tuple(weighted))


@torch.no_grad()
def _list_layer_ends(recipe: Recipe, pass_recipe: Pass) -> list[_LayerEnd]:
    """Return the ends of the backbone's blocks, except the last layer."""
    name = pass_recipe.backbone or recipe.backbone
    layers = build_backbone(name, pass_recipe.size, recipe.channels, False, recipe.width).layers
    features, ends = torch.zeros(1, recipe.channels, pass_recipe.size, pass_recipe.size), []
    with FlopCounterMode(display=False) as counter:
        for layer_name, layer in layers.items():
            features = layer.eval()(features)
            ends.append(_LayerEnd(layer_name, counter.get_total_flops(), features.shape[-1]))
    return [
        end._replace(flop_fraction=end.flop_fraction / ends[-1].flop_fraction)
        for end in ends[:-1]
        if isinstance(layers[end.layer], torch.nn.Sequential) or end.layer.startswith("block")
    ]


def _set_objectives(
    passes: Sequence[Pass], coarse: int, selected: tuple[str, ...]
) -> tuple[Pass, ...]:
    early_exit_count = sum(len(pass_recipe.exits) for pass_recipe in passes) - 1
    if not early_exit_count or not 0 <= coarse <= early_exit_count:
        raise EdgeExitError(
            f"The network has {early_exit_count} exits before its last, and only those can be "
            "coarse or favour classes. Ask for fewer, or add some with --exits."
        )
    updated, index = [], 0
    for pass_recipe in passes:
        exits = []
        for exit in pass_recipe.exits:
            favoured = selected if index < early_exit_count else ()
            exits.append(replace(exit, coarse=index < coarse, wanted=favoured))
            index += 1
        # A coarse pass is confident of no class, and would be left out as saving no time.
        optional = pass_recipe.optional and not exits[0].coarse
        # Distillation would replace these objectives by the last pass's.
        updated.append(
            replace(pass_recipe, exits=tuple(exits), optional=optional, distillation_epochs=0)
        )
    return tuple(updated)


def _apply_regime(recipe: Recipe, regime: Regime) -> Recipe:
    if regime == "joint":
        return recipe
    (pass_recipe,) = recipe.passes
    *branches, last = pass_recipe.exits
    if not branches:
        raise EdgeExitError(f"The {regime} regime needs branches. Give --exits 2 or more.")
    second = replace(pass_recipe, epochs=_SECOND_STAGE_EPOCH_FRACTION * pass_recipe.epochs)
    if regime == "fine-tuned":
        following = (*(replace(exit, weight=0) for exit in branches), replace(last, weight=1))
        return replace(recipe, start=recipe, passes=(replace(second, exits=following),))
    plain = replace(recipe, passes=(replace(pass_recipe, exits=(replace(last, weight=2),)),))
    return replace(recipe, start=plain, passes=(second,), frozen=regime == "exits-only")
