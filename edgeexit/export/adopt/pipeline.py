"""From a trained classifier and some images to a calibrated bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import torch

from edgeexit.bundle.archive import Bundle, check_output_path, write_bundle_with_backup
from edgeexit.bundle.costs import DEFAULT_TARGET, normalize_target
from edgeexit.bundle.manifest import Manifest, Precision
from edgeexit.bundle.validation import check_manifest
from edgeexit.cascade.activations import record_activations
from edgeexit.cascade.assembly import assemble_model
from edgeexit.cascade.branches import find_branch_points
from edgeexit.cascade.build import finish_bundle, partition_bundle, quantize_bundle
from edgeexit.cascade.candidates import CandidatePool
from edgeexit.cascade.errors import wrap_errors
from edgeexit.cascade.networks.classifier import ReferenceClassifier, Size
from edgeexit.cascade.networks.labels import check_labels, get_imagenet_labels
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.networks.sources import NetworkLike, load_network
from edgeexit.cascade.stages import create_stage, format_size
from edgeexit.data.datasets import Examples
from edgeexit.data.labels import read_labels
from edgeexit.errors import EdgeExitError
from edgeexit.export.adopt.dataset import load_images, read_directory_labels, split_images
from edgeexit.export.adopt.early_stages import EarlyStages, PassLike
from edgeexit.export.adopt.sanity import check_accuracy
from edgeexit.export.adopt.verification import verify_bundle
from edgeexit.graph.compaction import compact_bundle
from edgeexit.graph.qdq import is_quantized, mark_quantized_segments
from edgeexit.names import get_name_key
from edgeexit.progress import logger, show_spinner

PathLike: TypeAlias = str | os.PathLike[str]

BRANCH_DEPTHS = (0.15, 0.33, 0.5, 0.67, 0.82)


def adopt(
    source: NetworkLike,
    output: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    preprocessing: Preprocessing | str | None = None,
    size: int | Size | None = None,
    labels: PathLike | Sequence[str] | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
    unlabelled: bool = False,
    branch_at: Sequence[str] = (),
    passes: Sequence[PassLike] | None = None,
    first_look: bool = True,
    keep_all: bool = False,
    precision: Precision | Literal["compact"] | None = None,
    target: str = DEFAULT_TARGET,
) -> Bundle:
    """Add early exits to `source`, and write the bundle to `output`. See docs/export.md.

    `source` is an ONNX or TFLite file, a timm model's name or a torch module, and is not changed.
    `data` is a directory per class, or any images and videos. `passes` are the early stages to
    try: sizes for the network itself, or (timm name, size) for another. By default they are its
    smaller sizes and, with `first_look`, a small pretrained network if `source` is a slow one.
    With `keep_all`, no exit is dropped for saving no time. Times are estimates for `target`.
    """
    output, target = check_output_path(Path(output)), normalize_target(target)
    if precision not in (None, "fp32", "int8", "compact"):
        raise EdgeExitError(f"The precision is {precision!r}. Give fp32, int8 or compact.")
    paths = [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    if missing := [path for path in paths if not path.exists()]:
        raise EdgeExitError(
            f"There is no {missing[0]}. Give images, videos or directories of them."
        )
    if isinstance(preprocessing, str):
        preprocessing = Preprocessing.from_preset(preprocessing)
    size = (size, size) if isinstance(size, int) else size
    with show_spinner("Opening the network"):
        network = load_network(source, size, branch_at, with_labels=labels is None)
        classifier = ReferenceClassifier(network, preprocessing or Preprocessing(), size)
    class_names = _resolve_labels(labels, classifier, [] if unlabelled else paths)
    for group, members in (groups or {}).items():
        if not members or not set(members) <= set(class_names):
            raise EdgeExitError(f"The group '{group}' must list labels of the network. Correct it.")
    base_stage = create_stage(classifier, classifier.size, "full", format_size(classifier.size))
    early_stages = EarlyStages(classifier, class_names, passes)

    side, keep_aspect = (
        round(2 * max(classifier.size) / base_stage.input.crop),
        base_stage.input.keep_aspect,
    )
    image_set = load_images(
        paths, None if unlabelled else class_names, side, keep_aspect, output.parent
    )
    if image_set.targets is not None:
        check_accuracy(classifier, Examples(image_set.images, image_set.targets), class_names)
    all_indices = np.arange(len(image_set.thumbnails))
    base_activations = record_activations(
        find_branch_points(base_stage, BRANCH_DEPTHS), image_set.images, all_indices
    )
    targets = image_set.targets
    if targets is None:
        logger.info("The images have no labels, so the modes promise agreement with the network.")
        targets = base_activations[-1].get_predicted_classes()
    split = split_images(image_set, targets, class_names)
    indices = np.concatenate([split.fitting, split.validation])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        base_activations = [activations.select_images(indices) for activations in base_activations]
        pool = CandidatePool(
            base_activations, targets[split.validation], image_set.targets is not None
        )
        for point in (
            early_stages.find_pretrained_stages(base_stage, pool.can_fit) if first_look else ()
        ):
            pool.add_stage(record_activations([point], image_set.images, indices))
        early_stages.add_candidates(pool, image_set.images, indices)
        selected, exits = pool.select_exits(keep_all)

    points = [activations.branch_point for activations in selected]
    manifest = Manifest(
        labels=class_names,
        groups={group: tuple(members) for group, members in (groups or {}).items()},
        inputs=tuple(dict.fromkeys(point.stage.input for point in points)),
        segments=(),
        measure="agreement" if image_set.targets is None else "accuracy",
        source={
            "network": f"{network.credit}, with unmodified weights",
            "preprocessing": str(classifier.preprocessing),
            "exits": "; ".join(map(str, points)),
            "data": f"{len(split.fitting)} images, and {len(split.validation)} for validation",
        },
    )
    with show_spinner("Partitioning the network"):
        bundle = partition_bundle(assemble_model(selected, exits), manifest)
    with wrap_errors("The network does not fit in a bundle", "Use a smaller one."):
        check_manifest(bundle.manifest)
    examples = Examples(image_set.images, targets)
    verify_bundle(classifier, bundle, examples)
    validation = examples.take(split.validation)
    if precision == "compact":
        bundle = compact_bundle(bundle)
    if is_quantized(base_stage.model.graph):
        bundle = mark_quantized_segments(bundle)
    elif precision == "int8" or precision is None:
        bundle = _quantize_if_possible(
            bundle, examples.take(indices), validation, precision, target
        )
    bundle = finish_bundle(bundle, validation, target)
    write_bundle_with_backup(bundle, output)
    return bundle


def _quantize_if_possible(
    bundle: Bundle,
    training: Examples,
    validation: Examples,
    precision: Precision | None,
    target: str,
) -> Bundle:
    remedy = "Leave out --precision int8." if precision else "It runs as fp32."
    try:
        with wrap_errors("The network cannot be made int8", remedy):
            return quantize_bundle(bundle, training, validation, precision, target)
    except EdgeExitError as error:
        if precision:
            raise
        logger.info(str(error))
        return bundle


def _resolve_labels(
    labels: PathLike | Sequence[str] | None,
    classifier: ReferenceClassifier,
    paths: Sequence[Path],
) -> tuple[str, ...]:
    class_count = classifier.class_count
    if isinstance(labels, str | os.PathLike):
        if get_name_key(str(labels)) == "imagenet" and not Path(labels).is_file():
            labels = ("background",) * (class_count == 1001) + get_imagenet_labels()
        else:
            labels = read_labels(Path(labels))
    if labels is None:
        labels = classifier.source.labels or (
            read_directory_labels(paths, class_count) if paths else None
        )
    if labels is None:
        logger.info(
            "The network does not name its classes, so they are numbered. --labels names them."
        )
        labels = [f"class {index}" for index in range(class_count)]
    return check_labels(labels, class_count)
