"""Small test videos, written without the package's own encoder."""

from fractions import Fraction

import cv2
import numpy as np
import PIL.Image

from .dependencies import require_library

FRAME_COUNT = 12
SAVE_OPTIONS = {
    "gif": {"duration": 40},
    "png": {"duration": 40},
    "webp": {"duration": 40, "lossless": True},
    "avif": {"duration": 40, "quality": 100, "subsampling": "4:4:4"},
    "tif": {},
}


def make_frames(frame_count=FRAME_COUNT):
    """Return RGB frames of 64×48 pixels in which a red square moves right by 2 pixels a frame."""
    frames = np.zeros((frame_count, 48, 64, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[8:24, 2 * index : 2 * index + 16, 0] = 250
    return frames


def save_frames(path, frames, **options):
    """Write RGB `frames` as an animation, or as the pages of a TIFF file."""
    first_image, *other_images = map(PIL.Image.fromarray, frames)
    options = SAVE_OPTIONS.get(path.suffix[1:], {}) | options
    first_image.save(path, save_all=True, append_images=other_images, **options)
    return path


def _encode_silence(audio_stream, seconds):
    samples = np.zeros((1, 8000 * seconds), np.float32)
    silence = require_library("av").AudioFrame.from_ndarray(samples, "fltp", "mono")
    silence.sample_rate = 8000
    return [*audio_stream.encode(silence), *audio_stream.encode()]


def encode_video(
    path,
    frames,
    codec="libx264",
    *,
    container_format=None,
    container_options=None,
    display_matrix=None,
    audio_seconds=0,
    stream_count=1,
    **codec_attributes,
):
    """Write `frames`, which are RGB arrays or PyAV frames, at 25 frames per second."""
    av = require_library("av")
    frames = [
        av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame
        for frame in frames
    ]
    with av.open(str(path), "w", container_format, container_options=container_options) as output:
        streams = [output.add_stream(codec, rate=25) for _ in range(stream_count)]
        audio = output.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        attributes = {"width": frames[0].width, "height": frames[0].height, "pix_fmt": "yuv420p"}
        for stream in streams:
            for name, value in (attributes | codec_attributes).items():
                setattr(stream.codec_context, name, value)
            if display_matrix is not None:
                stream.set_display_matrix(display_matrix)
        for stream in streams:
            for index, frame in enumerate(frames):
                frame.pts = index
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        if audio is not None:
            output.mux(_encode_silence(audio, audio_seconds))
    return path


def encode_timed_video(path, timestamps_ms, audio_seconds=0):
    """Write one uniform gray H.264 frame at each timestamp."""
    av = require_library("av")
    time_base = Fraction(1, 1000)
    with av.open(str(path), "w") as output:
        video = output.add_stream("libx264", width=64, height=48)
        video.time_base = video.codec_context.time_base = time_base
        audio = output.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        for timestamp in timestamps_ms:
            rgb = np.full((48, 64, 3), timestamp % 256, np.uint8)
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts = timestamp
            frame.time_base = time_base
            output.mux(video.encode(frame))
        output.mux(video.encode())
        if audio is not None:
            output.mux(_encode_silence(audio, audio_seconds))
    return path


def encode_lossless_video(path, frames):
    """Write RGB `frames` of 64×48 pixels as FFV1, with OpenCV."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 5, (64, 48))
    for rgb in frames:
        writer.write(rgb[..., ::-1].copy())
    writer.release()
    return path


def decode_video(path):
    """Return the time in seconds and the RGB pixels of every frame, as PyAV alone decodes them."""
    with require_library("av").open(str(path)) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def list_packet_ranges(path):
    """Return the byte offset and size of each video packet."""
    with require_library("av").open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
