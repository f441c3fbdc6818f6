"""Finding the packets of a video that must be decoded to get only some of its frames.

This applies to intra-only codecs, and to H.264 and HEVC in MP4, QuickTime and Matroska files. There,
a packet is one frame, and its header tells which other packets it may depend on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

_PROGRESSIVE_FIELD_ORDERS = (0, 1)  # FFmpeg's AV_FIELD_UNKNOWN and AV_FIELD_PROGRESSIVE
_FORMATS_WITH_PTS = ("mov", "matroska")


class _NalSyntax(NamedTuple):
    """What the first byte of a NAL unit means in one codec."""

    length_size_offset: int  # In the extradata, which is an ISO/IEC 14496-15 configuration record.
    get_type: Callable[[int], int]
    slice_types: range
    idr_types: set[int]
    parameter_set_types: set[int]
    may_be_reference: Callable[[int], bool]


_NAL_SYNTAXES = {
    "h264": _NalSyntax(
        length_size_offset=4,
        get_type=lambda byte: byte & 0x1F,
        slice_types=range(1, 6),
        idr_types={5},
        parameter_set_types={7, 8},
        may_be_reference=lambda byte: byte & 0x60 != 0,
    ),
    "hevc": _NalSyntax(
        length_size_offset=21,
        get_type=lambda byte: byte >> 1,
        slice_types=range(32),
        idr_types={19, 20},
        parameter_set_types={32, 33, 34},
        # A non-reference picture may be a reference of a higher temporal layer.
        may_be_reference=lambda byte: True,
    ),
}


class _IrregularPacketError(Exception):
    """A packet is damaged, or is not one frame."""


class _Dependencies(NamedTuple):
    is_idr: bool  # Neither this packet nor a later one refers to an earlier frame.
    is_reference: bool  # Later packets may refer to its frame.
    has_parameters: bool  # Later packets may need it, even after an IDR frame.


class PacketFilter(NamedTuple):
    """The frames of a stream, by their presentation timestamps."""

    frame_indices: dict[int, int]
    required_timestamps: set[int]  # of the packets to decode


def _iterate_nal_headers(content: memoryview, length_size: int) -> Iterator[int]:
    """Yield the first byte of each length-prefixed NAL unit."""
    offset = 0
    while offset != len(content):
        if offset + length_size >= len(content):
            raise _IrregularPacketError
        yield content[offset + length_size]
        offset += length_size + int.from_bytes(content[offset : offset + length_size])


def _parse_nal_units(syntax: _NalSyntax, length_size: int, packet: Any) -> _Dependencies:
    headers = list(_iterate_nal_headers(memoryview(packet), length_size))
    types = set(map(syntax.get_type, headers))
    if types.isdisjoint(syntax.slice_types):
        raise _IrregularPacketError
    return _Dependencies(
        is_idr=bool(types & syntax.idr_types),
        is_reference=any(map(syntax.may_be_reference, headers)),
        has_parameters=bool(types & syntax.parameter_set_types),
    )


def _get_packet_parser(container: Any, stream: Any) -> Callable[[Any], _Dependencies] | None:
    """Return the function that gives a packet's dependencies, or None if they are unknown."""
    codec_context = stream.codec_context
    if codec_context.field_order not in _PROGRESSIVE_FIELD_ORDERS:
        return None  # Each field may have its own packet.
    if codec_context.codec.intra_only:
        return lambda packet: _Dependencies(is_idr=True, is_reference=False, has_parameters=False)
    syntax = _NAL_SYNTAXES.get(codec_context.name)
    extradata = codec_context.extradata or b""
    has_nal_lengths = extradata.startswith(b"\1")  # Otherwise start codes separate the units.
    if syntax and has_nal_lengths and container.format.name.startswith(_FORMATS_WITH_PTS):
        return partial(_parse_nal_units, syntax, (extradata[syntax.length_size_offset] & 3) + 1)
    return None


def _find_required_timestamps(
    packets: dict[int, _Dependencies], requested_timestamps: set[int]
) -> set[int]:
    """Add to `requested_timestamps` the packets that they depend on. `packets` is in decoding order."""
    required_timestamps = set()
    has_dependents = False
    for timestamp, packet in reversed(packets.items()):
        is_needed = timestamp in requested_timestamps or packet.has_parameters
        if is_needed or (has_dependents and packet.is_reference):
            required_timestamps.add(timestamp)
        has_dependents = (has_dependents or is_needed) and not packet.is_idr
    return required_timestamps


def build_packet_filter(
    container: Any, stream: Any, frame_indices: Sequence[int]
) -> PacketFilter | None:
    """Demultiplex a PyAV stream, and find the packets that the frames at `frame_indices` need.

    Return None if every packet must be decoded, because the codec is unsupported or the stream is
    irregular or damaged.
    """
    packets: dict[int, _Dependencies] = {}
    visible_timestamps = []
    try:
        parse_packet = _get_packet_parser(container, stream)
        if parse_packet is None:
            return None
        for packet in container.demux(stream):
            if not packet.size:
                continue
            dependencies = parse_packet(packet)
            has_unique_pts = packet.pts is not None and packet.pts not in packets
            if packet.is_corrupt or not has_unique_pts or not (packets or dependencies.is_idr):
                return None
            # The first packet names the encoder, whose known bugs the decoder compensates.
            if not packets or packet.has_sidedata("new_extradata"):
                dependencies = dependencies._replace(has_parameters=True)
            packets[packet.pts] = dependencies
            if not packet.is_discard:  # An edit list hides the others.
                visible_timestamps.append(packet.pts)
    except _IrregularPacketError:
        return None
    indices = {timestamp: index for index, timestamp in enumerate(sorted(visible_timestamps))}
    requested_timestamps = {
        timestamp for timestamp in indices if indices[timestamp] in frame_indices
    }
    return PacketFilter(indices, _find_required_timestamps(packets, requested_timestamps))
