import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.storage.snapshots import SnapshotStore, make_safe_filename

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
NOW, DAY_S = 1.8e9, 86_400


def create_files(directory, names, size_bytes=1500):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(bytes(size_bytes))
    return names


def save_and_trim(snapshots, name, max_mb):
    assert snapshots.save(name, IMAGE, max_mb)
    while snapshots.is_trimming:
        snapshots.poll()


def get_total_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("*/*.jpg"))


def test_cap_many_labels_keeps_recent_snapshots_and_each_best(tmp_path):
    old_names = [
        SnapshotStore.make_name(
            f"label{index // 5}", "frame", NOW - 180 * DAY_S + index, 0.9 - index % 5 / 10
        )
        for index in range(1500)
    ]
    create_files(tmp_path, old_names)
    drops = []
    snapshots = SnapshotStore(tmp_path, drops.append)
    new_names = [
        SnapshotStore.make_name("label0", "frame", NOW + index, 0.45) for index in range(100)
    ]
    for name in new_names:
        save_and_trim(snapshots, name, max_mb=2.1)
    assert all((tmp_path / name).exists() for name in new_names + old_names[::5])
    assert get_total_bytes(tmp_path) <= 2.1e6
    assert drops == ["snapshots_at_cap"] * sum(not (tmp_path / name).exists() for name in old_names)


def test_cap_more_labels_than_fit_keeps_recent_snapshots(tmp_path):
    create_files(
        tmp_path, [SnapshotStore.make_name(f"a{n}", "frame", NOW - 999 + n, 1) for n in range(200)]
    )
    snapshots = SnapshotStore(tmp_path)
    new_names = [SnapshotStore.make_name("a0", "frame", NOW + index, 0.5) for index in range(25)]
    for name in new_names:
        save_and_trim(snapshots, name, max_mb=0.1)
    assert all((tmp_path / name).exists() for name in new_names)
    assert get_total_bytes(tmp_path) <= 0.1e6


def test_cap_files_from_a_clock_far_ahead_go_first(tmp_path):
    future = [
        SnapshotStore.make_name("fox", "frame", NOW + 999 * DAY_S + n, 0.5) for n in range(60)
    ]
    create_files(tmp_path, future)
    snapshots = SnapshotStore(tmp_path)
    new_names = [SnapshotStore.make_name("fox", "frame", NOW + index, 0.5) for index in range(40)]
    for name in new_names:
        save_and_trim(snapshots, name, max_mb=0.1)
    assert all((tmp_path / name).exists() for name in new_names)


def test_cap_replaced_snapshot_ranks_by_its_new_confidence(tmp_path):
    improved = SnapshotStore.make_name("fox", "frame", NOW, 0.5)
    SnapshotStore(tmp_path).save(improved, IMAGE, 1)
    SnapshotStore(tmp_path).save(improved, IMAGE, 1, confidence=0.99)
    snapshots = SnapshotStore(tmp_path)
    for index in range(1, 30):
        save_and_trim(
            snapshots, SnapshotStore.make_name("fox", "frame", NOW + index, 0.8), max_mb=0.015
        )
    assert (tmp_path / improved).exists()


def test_save_large_directory_trims_in_batches(tmp_path, monkeypatch):
    create_files(
        tmp_path, [SnapshotStore.make_name("fox", "a", NOW - n, 0.5) for n in range(1, 7000)], 10
    )
    ticks = iter(range(10**9))
    monkeypatch.setattr("time.monotonic", lambda: next(ticks))  # Every time budget is spent.
    drops = []
    snapshots = SnapshotStore(tmp_path, drops.append)
    snapshots.save(SnapshotStore.make_name("fox", "a", NOW, 0.5), IMAGE, max_mb=0.01)
    assert not drops
    while snapshots.is_trimming:
        previous_count = len(drops)
        snapshots.poll()
        assert len(drops) - previous_count <= 1
    assert 9000 < get_total_bytes(tmp_path) <= 10_000


def test_cap_retains_the_best_of_every_label(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    (tmp_path / "sparrow").mkdir()
    (tmp_path / "sparrow" / "mine.jpg").write_text("not a snapshot")
    predictions = [("hawk", 0.5), ("sparrow", 0.99)] + [("sparrow", 0.6)] * 40
    names = [
        SnapshotStore.make_name(label, "a", time, confidence)
        for time, (label, confidence) in enumerate(predictions)
    ]
    for name in names:
        SnapshotStore(tmp_path).save(name, image, max_mb=0.015)  # Each as after a restart.
    remaining = [name for name in names if (tmp_path / name).exists()]
    assert sum((tmp_path / name).stat().st_size for name in remaining) <= 15_000
    assert len(remaining) > 7
    assert remaining == names[:2] + names[2 - len(remaining) :]
    assert (tmp_path / "sparrow" / "mine.jpg").exists()


def test_cap_files_deleted_by_the_user_free_capacity(tmp_path):
    snapshots, image = SnapshotStore(tmp_path), np.zeros((8, 8, 3), np.uint8)
    names = [SnapshotStore.make_name("fox", "frame", 1e9 + second, 0.9) for second in range(12)]
    snapshots.save(names[0], image, max_mb=1)
    eight_files_mb = 8.5 * (tmp_path / names[0]).stat().st_size / 1e6
    for name in names[1:]:
        snapshots.save(name, image, eight_files_mb)
        if name in names[4:8]:
            (tmp_path / name).unlink()
    assert [name for name in names if (tmp_path / name).exists()] == names[:4] + names[8:]


LABELS = st.text("aA./\\ :\0-é鳥", min_size=1, max_size=300)


@given(LABELS, LABELS)
def test_make_safe_filename_any_label_is_safe_and_unique(first, second):
    assert not set(make_safe_filename(first)) & set("/\\.\0:")
    assert len(make_safe_filename(first).encode()) < 200
    assert (make_safe_filename(first) == make_safe_filename(second)) == (first == second)
