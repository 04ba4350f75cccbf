import json
import struct
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from builders import create_image, draw_moving_shapes, simulate_full_disk, write_video

from darknet_py import Detector
from darknet_py.media.sources import Video
from darknet_py.media.video_reader import VideoInfo, read_frames
from darknet_py.media.video_writer import VideoWriter


def read_video(path):
    """Return the frames of the video at `path`, and the messages of its corruption errors."""
    errors = []
    return list(read_frames(Video(Path(path)), errors.append)), [str(error) for error in errors]


def read_packet_extents(path):
    """Return the byte offset and size of each non-empty video packet in `path`."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi", ".h264"])
def test_read_frames_yields_all_frames_and_timestamps_of_valid_file(suffix):
    frames, error_messages = read_video(write_video(Path(f"v{suffix}"), 30, rate=10))
    assert error_messages == [] and [frame.frame_index for frame in frames] == list(range(30))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
    assert abs(frames[7].decode_pixels().astype(int) - create_image(seed=7)).mean() < 12


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_read_frames_reports_no_corruption_when_audio_is_longer_than_video(suffix):
    frames, error_messages = read_video(write_video(Path(f"v{suffix}"), 20, audio_seconds=5))
    assert (len(frames), error_messages) == (20, [])


def test_read_frames_reports_no_corruption_for_edit_list():
    with (
        av.open(str(write_video(Path("original.mp4"), 40, rate=10))) as input_container,
        av.open("trimmed.mp4", "w") as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for packet in input_container.demux():
            if packet.size:  # the muxer writes an edit list that excludes negative timestamps
                timestamp_offset = round(1.5 / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - timestamp_offset,
                    packet.dts - timestamp_offset,
                    stream,
                )
                output_container.mux(packet)
    frames, error_messages = read_video("trimmed.mp4")
    assert (len(frames), frames[0].time, error_messages) == (25, 0, [])


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("packet_index", [22, 92])
def test_detect_reports_and_skips_corrupt_video_segment(run_cli, small_cfg, suffix, packet_index):
    path = write_video(
        Path(f"v{suffix}"), 100, **({"cluster_time_limit": "500"} if suffix == ".mkv" else {})
    )
    packets, video_bytes = read_packet_extents(path), bytearray(path.read_bytes())
    start, end = (
        packets[packet_index][0] + (400 if suffix == ".ts" else 0),
        packets[packet_index + 3][0],
    )
    video_bytes[start:end] = bytes(end - start)
    path.write_bytes(video_bytes)
    result = run_cli("detect", small_cfg, path, "--json")
    records = [json.loads(line) for line in result.out.splitlines()]
    assert result.status == 1 and f"{path}: the video is corrupt" in result.err
    assert 88 <= len(records) < 100 and records[-1]["time"] > 7


def test_read_frames_reports_truncated_file():
    path = write_video(Path("v.mp4"), 100, movflags="faststart")
    path.write_bytes(path.read_bytes()[: read_packet_extents(path)[93][0]])
    frames, (error_message,) = read_video(path)
    assert len(frames) == 93 and "corrupt or truncated" in error_message


def test_detect_reports_lost_frame_count_of_corrupt_reference_video(
    run_cli, small_cfg, shared_directory
):
    result = run_cli(
        "detect",
        small_cfg,
        shared_directory.parent / "cases/video-damaged-inside/clip.mp4",
        "--json",
    )
    assert (result.status, len(result.out.splitlines())) == (1, 195)
    assert (
        "5 frames are lost" in result.err
        and json.loads(result.out.splitlines()[-1])["frame"] == 199
    )


def test_read_frames_applies_display_rotation_like_opencv():
    video_bytes = bytearray(write_video(Path("v.mp4"), 2).read_bytes())
    matrix_offset = video_bytes.index(b"tkhd") + 44
    video_bytes[matrix_offset : matrix_offset + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    Path("v.mp4").write_bytes(video_bytes)
    expected = cv2.VideoCapture("v.mp4").read()[1]
    assert expected.shape == (80, 60, 3)
    assert abs(read_video("v.mp4")[0][0].decode_pixels().astype(int) - expected).mean() < 2


def test_detect_every_saves_nth_frames_with_source_timestamps(run_cli, small_cfg):
    path = write_video(Path("v.mp4"), 30, rate=Fraction(30000, 1001))
    result = run_cli("detect", small_cfg, path, "--every", 3, "--out", "o", "--json", "--conf", 1)
    records = [json.loads(record) for record in result.out.splitlines()]
    assert [record["frame"] for record in records] == list(range(0, 30, 3))
    frames, error_messages = read_video("o/v.mp4")
    assert error_messages == []
    for timestamps in ([record["time"] for record in records], [frame.time for frame in frames]):
        assert timestamps == pytest.approx(np.arange(0, 30, 3) * 1001 / 30000, abs=1e-4)
    assert abs(frames[2].decode_pixels().astype(int) - create_image(seed=6)).mean() < 12
    with av.open("o/v.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 80, 60)


def test_video_writer_accepts_odd_and_changing_frame_sizes():
    with closing(VideoWriter(Path("o.mp4"), VideoInfo())) as writer:
        writer.write_frame(create_image(81, 61), 0), writer.write_frame(create_image(40, 30), 0.5)
    assert [frame.decode_pixels().shape for frame in read_video("o.mp4")[0]] == [(62, 82, 3)] * 2


def test_detect_reports_video_output_path_when_disk_is_full(run_cli, small_cfg):
    write_video(Path("v.mp4"), 60)
    with simulate_full_disk():
        assert (
            "o/v.mp4: cannot write the video"
            in run_cli("detect", small_cfg, "v.mp4", "--out", "o").err
        )


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        (
            "rtsp://admin:p@ss@10.0.0.5:554/Streaming/Channels/101",
            "rtsp://10.0.0.5:554/Streaming/Channels/101",
        ),
        ("http://cam.local/video.mjpg?token=SECRET", "http://cam.local/video.mjpg"),
        ("rtsp://h/user=admin&password=SECRET&channel=1.sdp", "rtsp://h/***"),
        ("rtmp://h/live/kq93-x7b2-m1zz", "rtmp://h/live/***"),
        ("rtsp://admin:a/b#c@h/live", "rtsp://***"),
    ],
)
def test_video_str_and_repr_redact_url_credentials(url, expected_name):
    assert str(Video(url)) == repr(Video(url)) == expected_name


def test_read_frames_preserves_timestamps_of_b_frames_in_avi():
    frames, _ = read_video(
        write_video(Path("v.avi"), 30, rate=10, draw=draw_moving_shapes, size=(256, 256))
    )
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)


def test_read_frames_reports_gap_in_transport_stream():
    path = write_video(Path("v.ts"), 40)
    packets, video_bytes = read_packet_extents(path), bytearray(path.read_bytes())
    for lost_packet_count in range(1, 9):  # varies the gap in the 4-bit continuity counter
        start, stop = packets[15][0], packets[15 + lost_packet_count][0]
        path.write_bytes(video_bytes[:start] + bytes(stop - start) + video_bytes[stop:])
        assert read_video(path)[1]


def test_detector_stream_accepts_video_with_non_utf8_metadata(small_cfg):
    path = write_video(Path("v.mkv"), 3)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Lav\xe9"))
    assert len(list(Detector(small_cfg).stream(path))) == 3
