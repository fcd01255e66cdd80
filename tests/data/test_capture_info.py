import pytest
from PIL import ExifTags, Image

from edgeexit.data.capture_info import read_source_keys


def write_image(path, camera=None, taken_at=None):
    exif = Image.Exif()
    if camera:
        exif[ExifTags.Base.Model] = camera
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken_at
    Image.new("RGB", (8, 8)).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    "name",
    ["2024-03-09_07_10.jpg", "IMG_20240309_071000.jpg", "20240309071000.png", "2024.03.09.jpg"],
)
def test_read_source_keys_any_date_spelling_gives_the_day(tmp_path, name):
    names = (name, "2024-03-09 b.jpg", "2024-03-10 a.jpg")
    first, same_day, next_day = read_source_keys([write_image(tmp_path / n) for n in names])
    assert first == same_day < next_day


def test_read_source_keys_exif_overrides_the_name_and_sorts_by_camera_first(tmp_path):
    paths = [
        write_image(tmp_path / "2020-01-01.jpg", "A", "2024:05:02 10:00:00"),
        write_image(tmp_path / "2021-01-01.jpg", "A", "2024:05:01 10:00:00"),
        write_image(tmp_path / "2019-01-01.jpg", "B", "2024:04:01 10:00:00"),
    ]
    keys = read_source_keys(paths)
    assert keys[1] < keys[0] < keys[2]


def test_read_source_keys_serial_numbers_and_unreadable_files_give_none(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"junk")
    paths = [write_image(tmp_path / n) for n in ("10140303196.jpg", "20241399.jpg", "20240309.jpg")]
    assert read_source_keys([*paths, tmp_path / "broken.jpg"]) == ()
