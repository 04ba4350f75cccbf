import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import REFERENCE_DIRECTORY, create_image, write_random_image
from PIL import Image, ImageOps

from darknet_py import DarknetError, check, evaluate
from darknet_py.media import drawing
from darknet_py.media.arrays import convert_to_image
from darknet_py.media.images import inspect_image, read_image

BGR_IMAGE = create_image()
PIL_IMAGE = Image.fromarray(BGR_IMAGE[..., ::-1])
GRAY_IMAGE = np.repeat(np.asarray(PIL_IMAGE.convert("L"))[..., None], 3, 2)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation_like_pillow(suffix, orientation):
    path, exif = Path(f"数据 é{suffix}"), Image.Exif()
    exif[0x0112] = orientation
    PIL_IMAGE.save(path, exif=exif)
    with Image.open(path) as pil_image:
        expected = np.asarray(ImageOps.exif_transpose(pil_image))[..., ::-1]
    assert expected.shape[0] == (80 if orientation > 4 else 60)
    assert abs(read_image(path).astype(int) - expected).mean() < 1
    assert inspect_image(path).size == expected.shape[1::-1]
    with Image.open(path) as pil_image:
        assert np.array_equal(convert_to_image(pil_image), expected)


@pytest.mark.parametrize(
    ("file_name", "image", "expected"),
    [
        ("grey.png", PIL_IMAGE.convert("L"), GRAY_IMAGE),
        ("alpha.png", PIL_IMAGE.convert("RGBA"), BGR_IMAGE),
        ("deep.png", Image.fromarray(GRAY_IMAGE[..., 0].astype(np.uint16) * 257), GRAY_IMAGE),
        ("float.tif", Image.fromarray(GRAY_IMAGE[..., 0].astype(np.float32) / 255), GRAY_IMAGE),
        ("cmyk.jpg", PIL_IMAGE.convert("CMYK"), BGR_IMAGE),
        (
            "palette.png",
            PIL_IMAGE.quantize(),
            np.asarray(PIL_IMAGE.quantize().convert("RGB"))[..., ::-1],
        ),
        ("one.BMP", PIL_IMAGE.crop((0, 0, 1, 1)), BGR_IMAGE[:1, :1]),
    ],
)
def test_read_image_converts_pixel_formats_to_bgr(file_name, image, expected):
    image.save(file_name, quality=98)
    for actual in (read_image(file_name), convert_to_image(image)):
        assert actual.shape == expected.shape
        assert abs(actual.astype(int) - expected).mean() < 6


@pytest.mark.parametrize(
    "array",
    [
        *(
            BGR_IMAGE / 255,
            BGR_IMAGE.astype("f"),
            BGR_IMAGE.astype(int),
            BGR_IMAGE.astype(np.uint16) * 257,
        ),
        *(np.asfortranarray(BGR_IMAGE), cv2.cvtColor(BGR_IMAGE, cv2.COLOR_BGR2BGRA)),
    ],
)
def test_convert_to_image_accepts_array_dtypes_and_layouts(array):
    assert np.array_equal(convert_to_image(array), BGR_IMAGE)
    assert np.array_equal(convert_to_image(array, rgb=True), BGR_IMAGE[..., ::-1])


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        (BGR_IMAGE.transpose(2, 0, 1), r"for \(C, H, W\), pass image\.transpose"),
        (BGR_IMAGE / 127.5 - 1, "expected values in 0..255"),
        (BGR_IMAGE * np.nan, "expected values in 0..255"),
        (BGR_IMAGE[:0], "of shape"),
        (None, "cv2.imread"),
    ],
)
def test_convert_to_image_rejects_invalid_array(array, expected_message):
    with pytest.raises(DarknetError, match=expected_message):
        convert_to_image(array)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.7])
def test_read_image_rejects_truncated_file_and_reports_its_name(suffix, kept_fraction):
    path = write_random_image(Path(f"truncated{suffix}"))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    for reader in (read_image, inspect_image):
        with pytest.raises(DarknetError, match=path.name):
            reader(path)


def test_read_image_rejects_header_that_exceeds_pixel_limit():
    Path("huge.ppm").write_bytes(b"P6 60000 60000 255 ")
    with pytest.raises(DarknetError, match="exceeds the limit"):
        read_image("huge.ppm")


def test_draw_boxes_renders_non_latin_names_and_falls_back_to_class_id():
    def draw_label(class_name):
        return drawing.draw_boxes(
            create_image(400, 300), np.array([[9, 40, 99, 99]]), np.array([0]), [class_name]
        )

    assert not np.array_equal(draw_label("σκύλος"), draw_label("??????"))
    assert not np.array_equal(draw_label("σκύλος"), draw_label("#0"))
    assert np.array_equal(draw_label("\U0010fffd"), draw_label("#0"))


GRAY_RAMP = np.tile(np.arange(256, dtype=np.uint8).repeat(2), (8, 1))


@pytest.mark.parametrize(
    ("file_name", "pixels"),
    [
        ("ten.png", GRAY_RAMP.astype(np.uint16) * 4),
        ("fourteen.png", GRAY_RAMP.astype(np.uint16) * 64),
        ("thermal.tif", GRAY_RAMP.astype(np.uint16) * 3 + 29_000),
        ("celsius.tif", GRAY_RAMP.astype(np.float32) / 20 + 18),
        ("kelvin.tif", GRAY_RAMP.astype(np.float32) / 3 + 280),
        ("signed.tif", GRAY_RAMP.astype(np.int16) * 9 - 1000),
        ("colour.png", np.dstack([GRAY_RAMP.astype(np.uint16) * 16] * 3)),
    ],
)
def test_read_image_stretches_narrow_value_range(file_name, pixels):
    pixels = pixels.copy()
    pixels[4, 100] = 32_000  # a hot pixel
    pixels[5:, :9] = -9999 if pixels.dtype.kind in "fi" else 65_535  # no-data values
    cv2.imwrite(file_name, pixels)
    assert abs(read_image(file_name)[0, :, 0].astype(int) - GRAY_RAMP[0]).max() <= 1


def test_read_image_does_not_stretch_full_range_16_bit_image():
    dim_pixels = GRAY_RAMP // 2 + 20
    cv2.imwrite("a.png", dim_pixels.astype(np.uint16) * 257)
    assert np.array_equal(read_image("a.png")[..., 0], dim_pixels)


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("LA", ".png"), ("RGBA", ".webp")])
def test_read_image_composites_alpha_on_contrasting_background(
    foreground, background, mode, suffix
):
    transparent_image = Image.fromarray(
        np.dstack([np.full_like(GRAY_RAMP, foreground), GRAY_RAMP])
    ).convert(mode)
    transparent_image.save(f"a{suffix}", lossless=True, exact=True)
    expected = background + (foreground - background) * (GRAY_RAMP / 255)
    for actual in (read_image(f"a{suffix}"), convert_to_image(transparent_image)):
        assert abs(actual[..., 1] - expected).max() <= 1


def test_convert_to_image_ignores_all_zero_alpha_channel():
    assert np.array_equal(
        convert_to_image(np.dstack([BGR_IMAGE, np.zeros_like(BGR_IMAGE[..., 0])])), BGR_IMAGE
    )


def test_read_image_and_check_warn_about_multi_page_tiff(caplog):
    Path("d").mkdir()
    PIL_IMAGE.save("d/pages.tif", save_all=True, append_images=[PIL_IMAGE, PIL_IMAGE])
    Path("d/pages.txt").write_text("0 .5 .5 .5 .5")
    assert np.array_equal(read_image("d/pages.tif"), BGR_IMAGE)
    assert "first of its 3 pages" in caplog.text
    assert "first of its 3 pages" in str(check(data="d").problems)


JPEG_BYTES = cv2.imencode(".jpg", create_image(320, 240))[1].tobytes()


@pytest.mark.parametrize(
    "extraneous_bytes", [b"", b"xx"], ids=["valid header", "recoverable header error"]
)
@pytest.mark.parametrize("replacement_bytes", [b"", bytes(2000)], ids=["removed", "zeroed"])
def test_check_evaluate_and_detect_reject_jpeg_with_corrupt_scan_data(
    run_cli, small_cfg, replacement_bytes, extraneous_bytes
):
    write_random_image(Path("d/b.jpg"))
    Path("d/a.jpg").write_bytes(
        JPEG_BYTES[:20]
        + extraneous_bytes
        + JPEG_BYTES[20:3000]
        + replacement_bytes
        + JPEG_BYTES[5000:]
    )
    for stem in "ab":
        Path(f"d/{stem}.txt").write_text("0 .5 .5 .5 .5")
    report = check(data="d")
    assert "a.jpg: the image is corrupt or truncated" in str(report.problems[0])
    assert report.parts["all"]["images"] == len(evaluate(small_cfg, "d").samples) == 1
    assert run_cli("detect", small_cfg, "d/a.jpg").status == 1


@pytest.mark.parametrize(
    "jpeg_bytes",
    [
        JPEG_BYTES[:-2],
        JPEG_BYTES + b"a maker's trailer",
        JPEG_BYTES[:-2] + bytes(99) + JPEG_BYTES[-2:],
        JPEG_BYTES[:20] + b"stray" + JPEG_BYTES[20:],
    ],
    ids=["no end marker", "trailer", "padding", "extraneous bytes in the header"],
)
def test_read_image_accepts_malformed_jpeg_with_complete_pixel_data(jpeg_bytes):
    Path("a.jpg").write_bytes(jpeg_bytes)
    assert np.array_equal(read_image("a.jpg"), cv2.imdecode(np.frombuffer(JPEG_BYTES, np.uint8), 1))


def test_read_image_orients_heic_and_requires_pillow_heif(monkeypatch):
    path = REFERENCE_DIRECTORY / "turned.heic"  # PIL_IMAGE, stored with EXIF orientation 6
    expected = np.rot90(BGR_IMAGE, -1)
    assert inspect_image(path).size == (60, 80)
    assert abs(read_image(path).astype(int) - expected).mean() < 6
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DarknetError, match="pip install pillow_heif"):
        read_image(path)


def test_read_image_keeps_brightness_of_12_bit_image_with_soft_glint():
    scene = cv2.cvtColor(create_image(320, 240), cv2.COLOR_BGR2GRAY).astype(np.uint16) * 16
    distances = np.hypot(*(np.indices(scene.shape) - 100))
    cv2.imwrite("a.png", scene)
    cv2.imwrite("b.png", np.maximum(scene, 65535 * np.exp(-(distances**2) / 30)).astype(np.uint16))
    assert np.median(read_image("b.png")) > 0.75 * np.median(read_image("a.png"))


def test_read_image_brightness_is_continuous_in_top_value():
    means = []
    for top_value in range(15_000, 32_000, 250):
        cv2.imwrite("a.png", (GRAY_RAMP / 255 * top_value).astype(np.uint16))
        means.append(read_image("a.png").mean())
    assert abs(np.diff(means)).max() < 8  # 6% of the mean, for steps of up to 1.6%
