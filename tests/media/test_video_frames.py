"""Frames as a player shows them, and images as the frames of a video."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from builders import count_frames, create_image, write_random_image, write_video

from darknet_py.media.sources import Video, expand_sources
from darknet_py.media.video_frames import convert_frame_to_bgr
from darknet_py.media.video_reader import read_frames


def encode_and_decode(frame, path="v.mkv", codec="ffv1", configure=lambda stream: None):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, width=frame.width, height=frame.height)
        stream.codec_context.pix_fmt = frame.format.name
        configure(stream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    (decoded_frame,) = read_frames(Video(Path(path)), pytest.fail)
    return decoded_frame.decode_pixels()


def create_flat_frame(pixel_format, values, size=(64, 48), **tags):
    frame = av.VideoFrame(*size, pixel_format)
    dtype = np.uint16 if "10" in pixel_format else np.uint8
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // dtype().itemsize, value, dtype))
    for name, value in tags.items():
        setattr(frame, name, value)
    return frame


# Y, Cb and Cr of pure red, from ITU-R BT.601, BT.709 and BT.2020.
@pytest.mark.parametrize(
    ("pixel_format", "values", "size", "tags"),
    [
        ("yuv420p", (81, 90, 240), (64, 48), {}),
        ("yuv420p", (63, 102, 240), (64, 48), {"colorspace": 1}),
        ("yuv420p", (63, 102, 240), (1280, 720), {}),
        ("yuv420p", (81, 90, 240), (1280, 720), {"colorspace": 6}),
        ("yuv420p", (76, 85, 255), (64, 48), {"color_range": 2}),
        ("yuv420p", (64, 64, 255), (64, 48), {"colorspace": 8, "color_range": 2}),  # YCgCo
        ("yuv420p10le", (250, 409, 960), (64, 48), {"colorspace": 1}),
        ("yuv420p10le", (294, 387, 960), (64, 48), {"colorspace": 9}),
        ("yuv420p10le", (294, 387, 960), (64, 48), {"colorspace": 10}),
        ("yuv420p", (63, 102, 240), (64, 48), {"colorspace": 1, "color_trc": 9}),
        ("yuv420p", (63, 102, 240), (64, 48), {"colorspace": 1, "color_primaries": 3}),
    ],
)
def test_convert_frame_to_bgr_follows_colour_signalling(pixel_format, values, size, tags):
    image = convert_frame_to_bgr(create_flat_frame(pixel_format, values, size, **tags))
    np.testing.assert_allclose(image[9, 9], (0, 0, 255), atol=4)


@pytest.mark.parametrize(("transfer", "signal"), [(16, 0.38), (18, 0.38)])
def test_convert_frame_to_bgr_shows_hdr_grey_card_as_mid_grey(transfer, signal):
    # ITU-R BT.2408 gives an 18% grey card 26 of 203 nits, which is 100 after a gamma of 2.2.
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    frame = create_flat_frame("yuv420p10le", (round(64 + 876 * signal), 512, 512), **tags)
    np.testing.assert_allclose(convert_frame_to_bgr(frame)[9, 9], 100, atol=3)


def test_read_frames_stretches_12_bit_values_in_16_bit_video():
    pixels = np.tile(np.arange(256, dtype=np.uint16) * 16, (16, 1))
    image = encode_and_decode(av.VideoFrame.from_ndarray(pixels, "gray16le"))
    np.testing.assert_allclose(image[0, :, 0], range(256), atol=2)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_read_frames_applies_display_matrix(degrees, is_mirrored):
    image = create_image(64, 48)
    actual = encode_and_decode(
        av.VideoFrame.from_ndarray(image, "bgr24").reformat(format="rgb24"),
        "v.mov",
        "png",
        lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(image, degrees // 90)
    assert np.array_equal(actual, expected[:, ::-1] if is_mirrored else expected)


def test_expand_sources_recognizes_video_by_suffix_or_content():
    for name in ("a.m2ts", "b.DAV", "c.recording"):
        write_video(Path("v.mp4"), 3).rename(name)
    write_random_image(Path("d.jpg")).rename("d.photo")
    assert list(expand_sources(".")) == [Video(Path("a.m2ts")), Video(Path("b.DAV"))]
    actual = list(expand_sources(["c.recording", "d.photo"]))
    assert actual == [Video(Path("c.recording")), Path("d.photo")]


@pytest.mark.parametrize("suffix", [".ts", ".m2ts"])
def test_read_frames_reports_transport_stream_cut_inside_packet(suffix):
    path, errors = Path(f"v{suffix}"), []
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        for seed in range(20):
            frame = av.VideoFrame.from_ndarray(create_image(64, 48, seed), "bgr24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    assert len(list(read_frames(Video(path), pytest.fail))) == 20
    data = path.read_bytes()
    for size in range(len(data) * 3 // 4 | 1, len(data), 302):
        path.write_bytes(data[:size])
        errors.clear(), list(read_frames(Video(path), errors.append))
        assert errors


def test_detect_command_reads_frame_pattern_as_video(run_cli, small_cfg):
    for name in ("000007", "000008", "000010", "cover"):
        write_random_image(Path(f"frames/{name}.jpg"))
    result = run_cli("detect", small_cfg, "frames/%06d.jpg", "--json", "--out", "o")
    assert [json.loads(line)["frame"] for line in result.out.splitlines()] == [0, 1, 2]
    assert count_frames("o/frames.mp4") == 3
    assert len(run_cli("detect", small_cfg, "frames", "--json", "--every", 2).out.splitlines()) == 2
    Path("obj.data").write_text("names=small.names")
    for source, frame_count in (("frames/%06d.jpg", 3), ("frames", 4)):
        result = run_cli(
            *f"detector demo obj.data small.cfg small.weights {source} -dont_show".split()
        )
        assert result.out.count("Objects:") == frame_count


def test_detect_command_starts_new_tracks_in_each_directory(run_cli, trained_run, shapes_data):
    pytest.importorskip("trackers")
    for index in range(10):
        Path(f"d/{index // 5}").mkdir(parents=True, exist_ok=True)
        (shapes_data / "test/000.jpg").copy(f"d/{index // 5}/{index}.jpg")
    lines = run_cli("detect", trained_run, "d", "--track", "--json").out.splitlines()
    first_ids, second_ids = (
        {row["tracker_id"] for row in json.loads(lines[index])["detections"]} for index in (4, 9)
    )
    assert first_ids and second_ids and first_ids.isdisjoint(second_ids)
