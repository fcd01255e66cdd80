"""Measure the motion gate's savings and cost, and how well motion crops find small subjects.

python -m bench.gate flowers.edgeexit flowers-test --background one-by-one-person-detection.mp4
"""

import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import click
import cv2

import edgeexit
from bench.support import clips
from bench.support.results import save_result
from edgeexit.camera import MotionGate, SubjectFinder
from edgeexit.config.camera import MotionSettings
from edgeexit.data.video import read_video

_TIMED_PHOTO_COUNT = 10


def compare_with_every_frame(
    model: edgeexit.Model, photos: list[clips.Photo], yuv: bool
) -> dict[str, object]:
    """Score the most recent prediction at each frame, with and without the gate.

    Times are this thread's CPU time, which other processes disturb least.
    """
    gate, plan = MotionGate(MotionSettings()), model.plan("balanced")
    frame_count = passed_count = correct_count = gated_correct_count = 0
    seconds = seconds_gated = seconds_in_gate = 0.0
    current_label, detected_photos = None, set()
    for frame in clips.convert_frames(clips.generate_slideshow(photos), yuv):
        started = time.thread_time()
        passes = gate.check(frame.image, frame.time)
        checked = time.thread_time()
        label = model.predict(frame.image, mode=plan).top[0][0]
        inference_s = time.thread_time() - checked
        if passes:
            current_label = label
            detected_photos.add(frame.photo_index)
            passed_count += 1
            seconds_gated += inference_s
        frame_count += 1
        correct_count += label == frame.label
        gated_correct_count += current_label == frame.label
        seconds += inference_s
        seconds_in_gate += checked - started
    return {
        "photos": len(photos),
        "frames": frame_count,
        "frames_classified": passed_count,
        "photos_missed": len(photos) - len(detected_photos),
        "accuracy_every_frame_percent": round(100 * correct_count / frame_count, 2),
        "accuracy_gated_percent": round(100 * gated_correct_count / frame_count, 2),
        "inference_ms": round(1000 * seconds / frame_count, 3),
        "inference_time_share": round(seconds_gated / seconds, 4),
        "time_share_with_gate_itself": round((seconds_gated + seconds_in_gate) / seconds, 4),
    }


def measure_small_subjects(
    model: edgeexit.Model, photos: list[clips.Photo], video: Path, yuv: bool
) -> dict[str, object]:
    """Find and classify small subjects, on the first frame of `video` as the background."""
    settings = MotionSettings(crops=True)
    gate, finder = MotionGate(settings), SubjectFinder(settings)
    overlaps, false_box_count, seconds = [], 0, []
    votes: dict[int, Counter[str | None]] = defaultdict(Counter)
    boxes, label = [], None
    frames = clips.generate_small_subjects(photos, next(read_video(video)), visible_s=1, gap_s=0.4)
    for frame in clips.convert_frames(frames, yuv):
        if gate.check(frame.image, frame.time):
            started = time.thread_time()
            boxes = finder.find(frame.image, frame.time)
            seconds.append(time.thread_time() - started)
            label = model.predict(boxes[0].cut(frame.image)).label if boxes else None
        false_box_count += len(boxes) > (frame.box is not None)
        if frame.box and frame.photo_index is not None:
            overlaps.append(clips.compute_iou(boxes[0], frame.box) if boxes else 0.0)
            votes[frame.photo_index][label] += 1
    correct_count = sum(
        votes[n].most_common(1)[0][0] == photo.label for n, photo in enumerate(photos)
    )
    return {
        "visits": len(photos),
        "correct_label_percent": round(100 * correct_count / len(photos), 1),
        "mean_box_overlap": round(mean(overlaps), 3),
        "frames_with_subject_missed": overlaps.count(0.0),
        "frames_with_false_box": false_box_count,
        "finder_ms": round(1000 * mean(seconds), 3),
    }


def time_gate(photos: list[clips.Photo], size: tuple[int, int], yuv: bool) -> float:
    gate, seconds = MotionGate(MotionSettings()), []
    for frame in clips.convert_frames(
        clips.generate_slideshow(photos[:_TIMED_PHOTO_COUNT], size), yuv
    ):
        started = time.thread_time()
        gate.check(frame.image, frame.time)
        seconds.append(time.thread_time() - started)
    return round(1000 * mean(seconds), 3)


@click.command(help=__doc__)
@click.argument("bundle", metavar="MODEL")
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--background",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="A video whose first frame is the background for small subjects.",
)
@click.option("--photos", "max_count", type=click.IntRange(1), help="Use only this many photos.")
@click.option("--yuv", is_flag=True, help="Give frames as a CSI camera does, not as BGR.")
def main(bundle: str, data: Path, background: Path, max_count: int | None, yuv: bool) -> None:
    cv2.setNumThreads(1)
    model = edgeexit.load(bundle, threads=1)
    photos = clips.list_labelled_photos(data, max_count)
    save_result(
        "gate",
        {
            "model": Path(bundle).stem,
            "data": data.name,
            "yuv": yuv,
            "slideshow": compare_with_every_frame(model, photos, yuv),
            "small_subjects": measure_small_subjects(model, photos, background, yuv),
            "gate_ms": {
                f"{w}x{h}": time_gate(photos, (w, h), yuv) for w, h in ((640, 480), (1920, 1080))
            },
        },
    )


if __name__ == "__main__":
    main()
