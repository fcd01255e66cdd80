import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from edgeexit import EdgeExitError
from edgeexit.data import images
from edgeexit.data.images import find_images, read_image

RED, BLUE = (30, 30, 220), (220, 30, 30)  # BGR


@pytest.fixture
def upright_image():
    """Red above blue, 64 wide and 96 high."""
    image = np.full((96, 64, 3), BLUE, np.uint8)
    image[:48] = RED
    return Image.fromarray(image[..., ::-1])


def assert_upright(image):
    assert (image.shape, image.dtype) == ((96, 64, 3), np.uint8)
    np.testing.assert_allclose(image[[10, 80], 30], [RED, BLUE], atol=12)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(name, "RGB") for name in ("a.JPG", "a.webp", "a.bmp", "a.tiff", "a.avif", "a.HEIC")],
        *[("a.png", "RGBA"), ("a.png", "P"), ("a.gif", "P"), ("a.jpg", "CMYK"), ("é ü.png", "RGB")],
    ],
)
def test_read_image_any_format_gives_the_same_pixels(upright_image, tmp_path, name, mode):
    pillow_heif.register_heif_opener()
    upright_image.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert_upright(read_image(tmp_path / name))


@pytest.mark.parametrize(
    ("image_format", "name"), [("PNG", "a.jpg"), ("HEIF", "a.jpg"), ("JPEG", "a.heic")]
)
def test_read_image_wrong_suffix_is_ignored(upright_image, tmp_path, image_format, name):
    pillow_heif.register_heif_opener()
    upright_image.save(tmp_path / name, image_format)
    assert_upright(read_image(tmp_path / name))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic"])
def test_read_image_exif_orientation_is_applied(upright_image, tmp_path, name):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    upright_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif.tobytes())
    assert_upright(read_image(tmp_path / name))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (np.full((4, 4), 100, np.uint8), (100, 100, 100)),
        (np.full((4, 4), 100 * 257, np.uint16), (100, 100, 100)),
        (np.full((4, 4, 3), np.array(RED) * 257, np.uint16), RED),
        (np.full((4, 4, 4), (*RED, 0), np.uint8), (255, 255, 255)),
    ],
)
def test_read_image_gray_16_bit_or_transparent_converts_to_bgr(tmp_path, stored, expected):
    cv2.imwrite(str(tmp_path / "a.png"), stored)
    assert (read_image(tmp_path / "a.png") == expected).all()


def test_read_image_large_jpeg_is_decoded_at_reduced_scale(tmp_path):
    Image.new("RGB", (4000, 3000), "red").save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", min_side=320).shape == (375, 500, 3)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_read_image_large_png_or_tiff_is_downscaled_and_oriented(
    upright_image, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(images, "REDUCE_ABOVE_PIXELS", 10_000)
    exif = Image.Exif()
    exif[0x0112] = 6
    large = upright_image.resize((256, 384)).transpose(Image.Transpose.ROTATE_90)
    large.save(tmp_path / name, exif=exif.tobytes())
    assert_upright(read_image(tmp_path / name, min_side=64))


def test_read_image_corrupt_missing_or_oversized_file_is_named(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    for suffix in (".jpg", ".png", ".webp"):
        (tmp_path / f"cut{suffix}").write_bytes(cv2.imencode(suffix, noise)[1][:2000].tobytes())
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.heic").write_text("hello")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    for path in [*tmp_path.iterdir(), tmp_path / "missing.jpg"]:
        with pytest.raises(EdgeExitError, match=path.name):
            read_image(path)


def test_find_images_sorts_naturally_and_skips_ignored_names(tmp_path):
    for name in ("10.JPG", "2.png", "._2.png", ".DS_Store", "a.txt", "@eaDir/t.jpg", "sub/1.webp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    names = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path)]
    assert names == ["2.png", "10.JPG", "sub/1.webp"]
