"""Calibrating a bundle: solving its modes from a trace, which may come from a user's images."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Measure
from edgeexit.config.modes import GOALS, Goal, StopRule
from edgeexit.data.datasets import (
    read_labelled_images,
    sample_balanced_files,
    sample_balanced_indices,
    scan_held_out_split,
)
from edgeexit.data.inputs import read_unlabelled_images, suggest_unlabelled_option
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.merging import merge_traces
from edgeexit.policy.ood import compute_rejection_fraction, estimate_tail_threshold
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import select_stop_rule, solve_goal
from edgeexit.policy.trace import Trace, get_trace_capacity
from edgeexit.progress import logger
from edgeexit.runtime.executor import SegmentExecutor

_THRESHOLD_TOLERANCE = 0.05
"""The sampling error of the OOD threshold, as a fraction of its distance from the median."""
_SHIFT_FACTOR = 2
"""A class has shifted if this many times `unknown_percent` of its images are unknown."""
_MAX_LISTED_PATHS = 3


def calibrate_bundle(
    bundle: Bundle, trace: Trace, timings: Sequence[float], stop_rule: StopRule | None = None
) -> Bundle:
    """Return `bundle` with `trace` and `timings`, and with its modes solved from them.

    Without `stop_rule`, the fastest rule on `trace` is selected.
    """
    manifest = bundle.manifest
    trace = trace.take(sample_balanced_indices(trace.targets, _get_capacity(bundle)))
    segments = tuple(
        replace(segment, ms=ms) for segment, ms in zip(manifest.segments, timings, strict=True)
    )
    stop_rule = stop_rule or select_stop_rule(trace, timings)
    replay = Replay(trace, timings, stop_rule, LabelMap(manifest.labels, manifest.groups, Goal()))
    modes = {name: solve_goal(replay, goal) for name, goal in GOALS.items()}
    manifest = replace(
        manifest,
        segments=segments,
        stop_rule=stop_rule,
        modes=modes,
        copy_fraction=trace.copy_fraction,
    )
    return dataclasses.replace(bundle, manifest=manifest, trace=trace)


def calibrate_on_directory(bundle: Bundle, directory: Path, stop_rule: StopRule | None) -> Bundle:
    """Return `bundle` calibrated on `directory`, which has one subdirectory per class."""
    with suggest_unlabelled_option():
        files = scan_held_out_split(directory, ("val",)).list_with_targets(bundle.manifest.labels)
    executor = SegmentExecutor(bundle)
    files = sample_balanced_files(files, _get_capacity(bundle))
    # Unreadable files leave gaps, so each image is traced under its index in `files`.
    indexed_files = [(path, index) for index, (path, _) in enumerate(files)]
    indexed_images = read_labelled_images(indexed_files, bundle.manifest.min_decode_side)
    trace = executor.record_trace(indexed_images)
    paths, targets = zip(*(files[index] for index in trace.targets), strict=True)
    trace = dataclasses.replace(trace, targets=np.array(targets, np.int32))
    is_outlier = _find_labelled_outliers(trace, bundle)
    if outlier_count := int(is_outlier.sum()):
        ranking = np.argsort(-np.where(is_outlier, trace.ood_scores[-1], -np.inf))
        examples = [str(paths[index]) for index in ranking[: min(outlier_count, _MAX_LISTED_PATHS)]]
        logger.info(
            f"{outlier_count} of the {len(trace)} images are unknown to the model, and are left "
            f"out so that they cannot weaken its unknown check: {', '.join(examples)}"
            f"{' and more' if outlier_count > len(examples) else ''}. "
            "If they are filed correctly, train on them."
        )
    return _recalibrate(bundle, executor, trace.take(~is_outlier), "accuracy", stop_rule)


def calibrate_on_unlabelled(
    bundle: Bundle, paths: Sequence[Path], stop_rule: StopRule | None
) -> Bundle:
    """Return `bundle` calibrated to agree with its last exit on images and videos in `paths`."""
    executor = SegmentExecutor(bundle)
    logger.info("The images have no labels, so the modes promise agreement with the whole network.")
    images = read_unlabelled_images(paths, _get_capacity(bundle), bundle.manifest.min_decode_side)
    trace = _label_with_last_exit(executor.record_trace((image, 0) for image in images))
    # Without labels, there is no evidence that an unknown image shows any of the classes.
    inliers = trace.take(~_find_outliers(trace, bundle, _compute_outlier_threshold(bundle)))
    if len(inliers) < len(trace):
        logger.info(
            f"{len(trace) - len(inliers)} of the {len(trace)} images are unknown to the model, "
            "and are left out. If they do show its classes, sort them into a directory per class."
        )
    return _recalibrate(bundle, executor, inliers, "agreement", stop_rule)


def _recalibrate(
    bundle: Bundle,
    executor: SegmentExecutor,
    new_trace: Trace,
    measure: Measure,
    stop_rule: StopRule | None,
) -> Bundle:
    manifest, old_trace, trace = bundle.manifest, bundle.trace, new_trace
    if old_trace is not None and not len(new_trace):
        trace, measure = old_trace, manifest.measure
    elif old_trace is not None:
        if measure == "agreement" != manifest.measure:
            old_trace = _label_with_last_exit(old_trace)
        trace, includes_old = merge_traces(new_trace, old_trace, manifest.labels)
        # A trace that mixed labels with the network's own predictions would overstate accuracy.
        if includes_old and measure == "accuracy" != manifest.measure:
            logger.info("Those results have no labels, so the modes still promise agreement.")
            trace, measure = _label_with_last_exit(trace), "agreement"
    bundle = dataclasses.replace(bundle, manifest=replace(manifest, measure=measure))
    timings = manifest.timings if manifest.target else executor.time_segments()
    return calibrate_bundle(bundle, trace, timings, stop_rule)


def _get_capacity(bundle: Bundle) -> int:
    return get_trace_capacity(len(bundle.manifest.segments), len(bundle.manifest.labels))


def _get_unknown_percent(bundle: Bundle) -> float:
    return bundle.manifest.modes["full"].goal.unknown_percent


def _label_with_last_exit(trace: Trace) -> Trace:
    predicted_classes = trace.probabilities[-1].argmax(axis=-1).astype(np.int32)
    return dataclasses.replace(trace, targets=predicted_classes)


def _compute_outlier_threshold(bundle: Bundle) -> float:
    """Return the score up to which new images may raise the last exit's OOD threshold."""
    threshold = bundle.manifest.modes["full"].thresholds.rejection[-1]
    median = threshold if bundle.trace is None else np.median(bundle.trace.ood_scores[-1])
    return float(threshold + _THRESHOLD_TOLERANCE * (threshold - median))


def _find_outliers(trace: Trace, bundle: Bundle, threshold: float) -> NDArray[np.bool_]:
    """Return a mask of the images to exclude, so that the solved threshold is at most `threshold`.

    As many stay above it as the solver will reject, or each calibration would lower it.
    """
    scores = trace.ood_scores[-1]
    inlier_count = int((scores <= threshold).sum())
    fraction = compute_rejection_fraction(_get_unknown_percent(bundle), max(inlier_count, 1))
    rejected_count = max(int(fraction * (inlier_count + 1)) - 1, 0)
    is_outlier = np.zeros(len(trace), bool)
    is_outlier[np.argsort(scores)[inlier_count + rejected_count :]] = True
    return is_outlier


def _find_labelled_outliers(trace: Trace, bundle: Bundle) -> NDArray[np.bool_]:
    """Return a mask of the images that may be misfiled, rather than from another camera or site.

    A new camera raises the OOD scores of most classes, and the model still classifies them
    correctly. Misfiled images are in few classes, or disagree with their labels.
    """
    scores, threshold = trace.ood_scores[-1], _compute_outlier_threshold(bundle)
    is_correct = trace.probabilities[-1].argmax(axis=-1) == trace.targets
    percent = _get_unknown_percent(bundle)
    image_counts = np.bincount(trace.targets, is_correct)
    ood_counts = np.bincount(trace.targets, is_correct & (scores > threshold))
    shifted_count = (ood_counts > _SHIFT_FACTOR * percent / 100 * image_counts).sum()
    if shifted_count > max(np.count_nonzero(image_counts) / 2, 1):
        logger.info(
            f"{(scores > threshold).sum()} of the {len(trace)} images were unknown to the model, "
            "across most classes, as from another camera. Its unknown check is loosened to accept "
            "them, so it will also accept more images of other things."
        )
        fraction = compute_rejection_fraction(percent, is_correct.sum())
        threshold = estimate_tail_threshold(scores[is_correct], fraction)
    return _find_outliers(trace, bundle, threshold)
