"""Video decoding, and H.264 encoding that preserves timing, colors and aspect ratio."""

import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, format_count
from ..image.exif import orient_pixels
from ..optional import import_optional
from ..outputs import MARKER, OutputType, atomic_write
from .containers import (
    count_indexed_frames,
    get_declared_duration,
    has_pts_in_decoding_order,
    is_truncated,
)
from .packet_filter import PacketFilter, build_packet_filter

ALL_FRAMES = range(sys.maxsize)
_TIME_BASE = Fraction(1, 90_000)  # seconds
# So that a playlist under a video's name cannot open anything else.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
_H264_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
_MAX_REORDERED_FRAMES = 4  # that can follow the frame of the last packet in display order
_MAX_PADDING_SECONDS = 1  # by which a header may overstate the duration of a complete file

# Code points of ITU-T H.273.
_BT709 = 1
_UNSPECIFIED = 2
_ENCODABLE_MATRICES = (_BT709, _UNSPECIFIED, 5, 6, 9)  # 5 and 6 are BT.601, and 9 is BT.2020.
_LIMITED_RANGE = 1  # FFmpeg's AVCOL_RANGE_MPEG

# By whether the axes are swapped, x is then mirrored, and y is then mirrored.
_EXIF_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}


class DisplayMetadata(NamedTuple):
    """The stream properties that affect display. The defaults describe an sRGB image."""

    pixel_aspect_ratio: Fraction = Fraction(1)
    color_matrix: int = _BT709
    color_primaries: int = _BT709
    color_transfer: int = _BT709


class Frame(NamedTuple):
    """A frame of a video or an animation, or a page of a TIFF file."""

    rgb: np.ndarray  # with the orientation applied
    time: Fraction  # seconds, as is the duration
    duration: Fraction
    frame_index: int = 0
    path: str | None = None
    display: DisplayMetadata = DisplayMetadata()
    skipped_count: int = 0  # The frames after this one that were skipped. `duration` includes them.


class StreamEnd(NamedTuple):
    """The position after the last frame that was read or skipped."""

    frame_index: int
    time: Fraction


def cover_skipped_frames(items: Iterable[Frame | StreamEnd]) -> Iterator[Frame]:
    """Yield each frame, extended over the skipped frames up to the next item."""
    frame = None
    for item in items:
        if frame is not None:
            skipped_count = item.frame_index - frame.frame_index - 1
            if skipped_count > 0:
                duration = max(item.time - frame.time, frame.duration)
                frame = frame._replace(duration=duration, skipped_count=skipped_count)
            yield frame
        frame = item if isinstance(item, Frame) else None


def _get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that is nearest to the frame's display matrix."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` makes a reference cycle, which holds the pixels until a garbage collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", matrix)  # (x, y) is shown at (ax + cy, bx + dy).
    if abs(b) > abs(a):
        return _EXIF_ORIENTATIONS[True, c < 0, b < 0]
    return _EXIF_ORIENTATIONS[False, a < 0, d < 0]


def _get_display_metadata(stream: Any, frame: Any, orientation: int) -> DisplayMetadata:
    """Keep an untagged matrix untagged, so that a player assumes the same one for the output."""
    ratio = Fraction(stream.sample_aspect_ratio or 1)
    is_yuv = not (frame.format.is_rgb or frame.format.has_palette)
    keeps_matrix = is_yuv and frame.colorspace in _ENCODABLE_MATRICES
    return DisplayMetadata(
        pixel_aspect_ratio=1 / ratio if orientation > 4 else ratio,
        color_matrix=frame.colorspace if keeps_matrix else _BT709,
        color_primaries=frame.color_primaries,
        color_transfer=frame.color_trc,
    )


@contextmanager
def _open_video_streams(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    """Yield a PyAV container with its video streams, of which the first is decodable."""
    av = import_optional("av", "Reading a video")
    cover_art = av.stream.Disposition.attached_pic
    with path.open("rb") as file, av.open(file, "r", options=_NO_PROTOCOLS) as container:
        streams = [
            stream for stream in container.streams.video if cover_art not in stream.disposition
        ]
        if not streams or streams[0].codec_context is None:
            raise InputError(f"Cannot read the video {path}: it has no decodable video stream.")
        yield container, streams


def _find_packet_filter(path: Path, frame_indices: Sequence[int]) -> PacketFilter | None:
    av = import_optional("av", "Reading a video")
    if is_truncated(path):
        return None
    # The decoder meets the same error again, after the frames before it.
    with suppress(av.FFmpegError), _open_video_streams(path) as (container, streams):
        return build_packet_filter(container, streams[0], frame_indices)
    return None


class _VideoDecoder:
    """Decodes the first video stream, and counts the frames of the file that it does not yield."""

    def __init__(
        self, container: Any, streams: list[Any], path: Path, frame_indices: Sequence[int]
    ) -> None:
        self.av = import_optional("av", "Reading a video")
        self.container = container
        self.stream, *self.other_streams = streams
        self.find_packet_filter = cache(partial(_find_packet_filter, path, frame_indices))
        self.packet_filter = None if frame_indices == ALL_FRAMES else self.find_packet_filter()
        self.time_base = Fraction(self.stream.time_base or _TIME_BASE)
        self.start_time = (self.stream.start_time or 0) * self.time_base
        self.frame_duration = 1 / Fraction(self.stream.guessed_rate or 25)
        self.is_truncated = is_truncated(path)
        self.has_errors = False
        self.packet_count = 0
        self.frame_count = 0  # Including those whose packets were filtered out.
        self.other_frame_count = 0
        self.last_corrupt_frame: int | None = None
        self.end_time = 0.0  # of the last packet of any stream
        self.filtered_end_time = Fraction(0)  # of the last packet that was filtered out

    def decode(self) -> Iterator[tuple[int, Any]]:
        """Yield each PyAV frame with its index. As FFmpeg does, continue after a damaged packet."""
        self.stream.codec_context.thread_type = "AUTO"
        needs_sorted_pts = has_pts_in_decoding_order(self.container, self.stream)
        sorted_pts: deque[int | None] = deque()
        for packet in self.container.demux():
            if packet.size:
                self._count_packet(packet)
            if packet.stream is not self.stream or self._filter_out(packet):
                continue
            self.has_errors |= packet.is_corrupt
            if packet.is_corrupt and self.is_truncated:
                continue  # Its error would discard the intact frames that other threads hold.
            try:
                frames = packet.decode()
            except self.av.FFmpegError:
                self.has_errors = True
                # So that the later frames have the same indices with any `frame_indices`.
                self.packet_filter = self.find_packet_filter()
                continue
            if needs_sorted_pts and packet.size:
                sorted_pts.append(packet.pts)
            for frame in frames:
                if sorted_pts:
                    frame.pts = sorted_pts.popleft()
                if frame.is_corrupt:
                    self.last_corrupt_frame = self.frame_count
                frame_index = self.frame_count
                if self.packet_filter is not None:
                    frame_index = self.packet_filter.frame_indices[frame.pts]
                self.frame_count += 1
                yield frame_index, frame

    def get_time_span(
        self, frame_or_packet: Any, default_time: Fraction
    ) -> tuple[Fraction, Fraction]:
        """Return the presentation time and the duration, in seconds."""
        pts = frame_or_packet.pts
        time = default_time if pts is None else pts * self.time_base - self.start_time
        return time, (frame_or_packet.duration or 0) * self.time_base or self.frame_duration

    def _filter_out(self, packet: Any) -> bool:
        """Return whether no requested frame needs `packet`, and if so, count its frame."""
        if self.packet_filter is None or not packet.size:
            return False
        if packet.pts in self.packet_filter.required_timestamps:
            return False
        time, duration = self.get_time_span(packet, self.filtered_end_time)
        if not packet.is_discard:
            self.frame_count += 1
            self.filtered_end_time = max(self.filtered_end_time, time + duration)
        return True

    def _count_packet(self, packet: Any) -> None:
        has_pts = packet.pts is not None and self.container.format.name != "avi"
        timestamp = packet.pts if has_pts else packet.dts
        if timestamp is not None:
            duration = (packet.duration or 0) * packet.time_base or self.frame_duration
            self.end_time = max(self.end_time, float(timestamp * packet.time_base + duration))
        if not packet.is_discard:  # An edit list hides these.
            self.packet_count += packet.stream is self.stream
            self.other_frame_count += packet.stream in self.other_streams

    def _count_absent_frames(self) -> int:
        """Count the frames that the header declares, and for which no packet was read."""
        indexed_count = count_indexed_frames(self.container, self.stream) - self.packet_count
        gap = get_declared_duration(self.container, self.stream) - self.end_time
        tolerance = 0 if self.is_truncated else _MAX_PADDING_SECONDS
        timed_count = round(gap / self.frame_duration) if gap > tolerance else 0
        return max(indexed_count, timed_count)

    def describe_loss(self) -> str | None:
        """After decoding, describe which frames were not yielded, if any."""
        undecoded_count = max(self.packet_count - self.frame_count, 0)
        if undecoded_count and not self.has_errors and self.find_packet_filter() is None:
            undecoded_count = 0  # Such packets may be second fields or hidden references.
        lost_count = self._count_absent_frames() + undecoded_count
        if lost_count:
            total = format_count(self.frame_count + lost_count, "frame")
            return f"it is truncated or damaged, so about {lost_count} of {total} were not read"
        ends_within_frame = (
            self.packet_filter is None  # Otherwise every packet was complete.
            and self.last_corrupt_frame is not None
            and self.frame_count - self.last_corrupt_frame <= _MAX_REORDERED_FRAMES
        )
        if self.is_truncated or ends_within_frame or not self.frame_count:
            frames = format_count(self.frame_count, "frame")
            return f"it is truncated after {frames}, and the number of missing frames is unknown"
        if self.other_frame_count:
            frames = format_count(self.other_frame_count, "frame")
            return f"only its first video stream was read, and not the {frames} of the others"
        return None


def _decode_frames(path: Path, frame_indices: Sequence[int]) -> Iterator[Frame | StreamEnd]:
    av = import_optional("av", "Reading a video")
    reformatter = av.video.reformatter.VideoReformatter()
    end = StreamEnd(0, Fraction(0))
    loss_description = None
    try:
        with _open_video_streams(path) as (container, streams):
            decoder = _VideoDecoder(container, streams, path, frame_indices)
            for frame_index, frame in decoder.decode():
                time, duration = decoder.get_time_span(frame, end.time)
                if frame_index in frame_indices:
                    orientation = _get_orientation(frame)
                    rgb = reformatter.reformat(frame, format="rgb24").to_ndarray()
                    rgb = orient_pixels(rgb, orientation)
                    display = _get_display_metadata(decoder.stream, frame, orientation)
                    yield Frame(rgb, time, duration, frame_index, str(path), display)
                end = StreamEnd(frame_index + 1, time + duration)
                if frame_index >= frame_indices[-1]:
                    break
            else:
                end = StreamEnd(decoder.frame_count, max(end.time, decoder.filtered_end_time))
                loss_description = decoder.describe_loss()
    except (av.FFmpegError, OSError) as error:
        yield end
        raise InputError(
            f"Cannot read the video {path} beyond frame {end.frame_index}: {error}"
        ) from error
    yield end
    if loss_description:
        raise InputError(f"Cannot read all of the video {path}: {loss_description}.")


def read_frames(path: Path, frame_indices: Sequence[int] = ALL_FRAMES) -> Iterator[Frame]:
    """Yield the frames at the ascending `frame_indices`, and then raise `InputError` for lost ones.

    The other frames are never converted to RGB, and where possible are not decoded.
    """
    return cover_skipped_frames(_decode_frames(path, frame_indices))


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that encodes one frame. The first frame sets the size and the metadata.

    The file appears at `path` only once it is complete.
    """
    av = import_optional("av", "Writing a video")
    durations: dict[int, int] = {}  # by presentation timestamp; both in units of _TIME_BASE
    last_pts = -1
    reformatter = av.video.reformatter.VideoReformatter()

    def encode_and_mux(video_frame: Any) -> None:
        for packet in stream.encode(video_frame):
            packet.duration = durations.pop(packet.pts or 0, 0)
            container.mux(packet)

    def write_frame(frame: Frame) -> None:
        nonlocal last_pts
        height, width = frame.rgb.shape[:2]
        # H.264 needs an even width and height.
        padded_rgb = np.pad(frame.rgb, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if last_pts < 0:
            codec.height, codec.width = padded_rgb.shape[:2]
            codec.sample_aspect_ratio = frame.display.pixel_aspect_ratio
            codec.colorspace = frame.display.color_matrix
            codec.color_primaries = frame.display.color_primaries
            codec.color_trc = frame.display.color_transfer
            codec.color_range = _LIMITED_RANGE
        video_frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(padded_rgb, "rgb24"),
            codec.width,
            codec.height,
            codec.pix_fmt,
            dst_colorspace=codec.colorspace,
            dst_color_range=codec.color_range,
        )
        last_pts = max(round(frame.time / _TIME_BASE), last_pts + 1)
        video_frame.pts = last_pts
        video_frame.time_base = _TIME_BASE
        durations[last_pts] = round(frame.duration / _TIME_BASE)
        encode_and_mux(video_frame)

    with (
        atomic_write(path, OutputType.VIDEO) as temporary_path,
        av.open(str(temporary_path), "w", "mp4", {"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = MARKER
        stream = container.add_stream("libx264", options=_H264_OPTIONS)
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        stream.time_base = _TIME_BASE
        codec.time_base = _TIME_BASE
        yield write_frame
        encode_and_mux(None)  # Flushes the encoder.
