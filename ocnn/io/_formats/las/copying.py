"""Copies a LAS or LAZ file with new labels, keeping its header and records byte for byte.

In a large LAZ file, only the layer of the classes is compressed again if nothing else changes.
Waveforms in a file of their own are copied too, since programs find them by the point file's name.
"""

import bisect
import contextlib
import copy
import filecmp
import io
import shutil
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ocnn._conventions import XYZ
from ocnn._support import read_ahead, replacing, require
from ocnn.io._errors import is_same_file
from ocnn.io._fields import label_column
from ocnn.io._formats.las import parallel, structure
from ocnn.io._formats.las.extra_bytes import HAS_NO_DATA, HAS_RANGE, Descriptor, join_descriptors
from ocnn.io._formats.las.laz import (
    finish_wave_packets,
    has_own_layer,
    layer_count,
    layers_of,
    wave_checksum,
)
from ocnn.io._formats.las.laz_filter import CHUNK_POINTS
from ocnn.io._formats.las.reading import Field, Source, dimension_of, examine, set_extra_bytes
from ocnn.io._formats.las.writing import check_fit, open_writer
from ocnn.io._tables import BATCH_POINTS, LabelStream, NewLabels

_INTERNAL_WAVEFORMS, _EXTERNAL_WAVEFORMS = 0b010, 0b100
_FIRST_EXTENDED_FORMAT = 6
_DESCRIPTION = slice(22, 54)
_LARGEST_SIZE = 65535  # Of a point, and of the data of a VLR.
_EVLR_SIZE = 20  # Where the header of an EVLR has the size of its data.

_LAYERED_FORMATS = (6, 7, 8)
_STATISTICS = ("point_count", "mins", "maxs", "number_of_points_by_return")
_SINCE_LAS_1_5 = ("min_gps_time", "max_gps_time")

# LAStools compresses a .wdp file to .wdz.
_WAVEFORM_SUFFIXES = (".wdp", ".WDP", ".wdz", ".WDZ")
_POINT_SUFFIXES = (".las", ".LAS", ".laz", ".LAZ")


def relabel(source: Path, destination: Path, labels: LabelStream) -> None:
    laspy, original = require("laspy", "io"), examine(source)
    header, descriptors = _header_for_copy(original.header), list(original.descriptors)
    dimensions = [_declare(one, original, header, descriptors) for one in labels.sample.each()]
    vlrs, evlrs = _records(original, descriptors)
    # laspy leaves room for the records, which replace these blanks once it has finished.
    header.vlrs[:] = [laspy.VLR("", 0, "", vlr[structure.VLR_HEADER.size :]) for vlr in vlrs]
    with replacing(destination) as stream:
        if _can_reclassify(original, destination, dimensions, labels):
            writer, checksum = _reclassify(stream, header, destination, original, labels), 0
        else:
            with open_writer(stream, header, destination, original.header.point_count) as writer:
                checksum = _write_points(writer, original, dimensions, labels)
        _write_at(stream, structure.ORIGIN.start, original.records.head[structure.ORIGIN])
        _write_at(stream, structure.unpack(stream, structure.HEADER_SIZE, "<H")[0], b"".join(vlrs))
        _write_legacy_counts(stream, writer.header)
        has_packets = header.point_format.has_waveform_packet
        if has_packets and writer.header.are_points_compressed:
            finish_wave_packets(stream, writer.header, checksum)
        inside = _append_evlrs(stream, original, evlrs, header.version.minor)
        beside = _external_waveforms(source) if has_packets and not inside else []
        if header.version.minor >= 3:
            _point_to_waveforms(stream, inside, bool(beside))
        stream.flush()  # A full disk shows before the waveforms have their name.
        _copy_waveforms(beside, destination)


def _write_points(writer: Any, source: Source, dimensions: list[str], labels: LabelStream) -> int:
    """Writes the source's points with these fields set, and returns their `wave_checksum`."""

    def labelled(batch: Any) -> Any:
        if batch.point_format.size < writer.header.point_format.size:
            batch = _widened(batch, writer.header)
        new = labels.take(len(batch), source.header.point_count)
        for dimension, one in zip(dimensions, new.each(), strict=True):
            check_fit(writer.header.point_format, dimension, one.labels, one.field)
            batch[dimension] = one.labels
        return batch

    checksum = 0
    for batch in read_ahead(map(labelled, read_ahead(source.batches(BATCH_POINTS // 2)))):
        writer.write_points(batch)
        checksum = wave_checksum(_rows(batch), batch.point_format, checksum)
    labels.finish()
    return checksum


def _widened(batch: Any, header: Any) -> Any:
    """`batch` in the point format of `header`, which has more fields."""
    wider = require("laspy", "io").ScaleAwarePointRecord.zeros(len(batch), header=header)
    _rows(wider)[:, : batch.array.itemsize] = _rows(batch)
    return wider


def _rows(batch: Any) -> np.ndarray:
    return batch.array.view(np.uint8).reshape(-1, batch.array.itemsize)


def _declare(new: NewLabels, source: Source, header: Any, descriptors: list[Descriptor]) -> str:
    """Makes `header` and `descriptors` ready for one field, and returns laspy's name for it."""
    position = new.position(list(source.fields))
    if position == len(source.fields):
        # Arrays and packed bits are read under other names, but other programs would see two alike.
        if new.field in (*(item.name for item in descriptors), *header.point_format.dtype().names):
            raise ValueError(
                f"it uses the name {new.field!r} for several values. Name another field."
            )
        descriptors.append(Descriptor.of(new.field, label_column(new.labels).dtype))
        set_extra_bytes(header, descriptors)
        return dimension_of(len(descriptors) - 1)
    field = list(source.fields.values())[position]
    if new.labels.dtype.kind == "f":
        held = header.point_format.dimension_by_name(field.dimension)
        if held.kind.name != "FloatingPoint" or held.is_scaled:
            raise ValueError(
                f"its own field {new.field!r} does not hold plain floats, and would lose the "
                "values. Write the copy as PLY, or without that field."
            )
    if field.descriptor is not None:
        old = descriptors[field.descriptor]
        descriptors[field.descriptor] = _for_labels(old, header, field, new.labels)
    return field.dimension


def _header_for_copy(source: Any) -> Any:
    header = copy.deepcopy(source)
    # laspy reads, but does not write, version 1.0 and a format newer than its file's version.
    first_minor = 1 + bisect.bisect([2, 4, _FIRST_EXTENDED_FORMAT], header.point_format.id)
    if header.version.minor > 4 and header.point_format.id < _FIRST_EXTENDED_FORMAT:
        raise ValueError(
            f"LAS 1.5 has no point format {header.point_format.id}, so a copy would not be valid. "
            "Export it as LAS 1.4, or write the copy as PLY."
        )
    header.version = type(header.version)(1, max(header.version.minor, first_minor))
    return header


def _for_labels(old: Descriptor, header: Any, field: Field, labels: np.ndarray) -> Descriptor:
    """The descriptor of a replaced field, without what the labels would make untrue."""
    dimension = header.point_format.dimension_by_name(field.dimension)
    no_data = old.no_data(0)
    if no_data is not None and dimension.scales is not None:
        no_data = no_data * dimension.scales[0] + dimension.offsets[0]
    is_a_label = no_data is not None and np.isclose(labels, no_data, rtol=0).any()
    return old.without(HAS_RANGE | HAS_NO_DATA if is_a_label else HAS_RANGE)


def _is_kept(record: structure.Record) -> bool:
    # A COPC index gives byte offsets into the source, and the writer describes its own compression.
    return record.user != b"copc" and record.kind != structure.LASZIP


def _records(
    source: Source, descriptors: list[Descriptor]
) -> tuple[list[bytes], list[structure.Record]]:
    """Each VLR of the copy with its header, and the source's EVLRs that the copy keeps."""
    found = source.records
    vlrs = {r: found.head[r.start : r.end] for r in found.vlrs if _is_kept(r)}
    evlrs = [record for record in found.evlrs if _is_kept(record)]
    if descriptors == source.descriptors:
        return [*vlrs.values()], evlrs
    # One VLR describes all extra bytes, since laspy reads only the first and no EVLR.
    data = join_descriptors(descriptors)
    size = source.header.point_format.num_standard_bytes
    if max(len(data), size + sum(item.dtype.itemsize for item in descriptors)) > _LARGEST_SIZE:
        raise ValueError(
            "it has too many extra bytes to describe them together with the labels. "
            "Put the labels in 'classification' and add no other field, or write the copy as PLY."
        )
    new = bytearray(structure.VLR_HEADER.pack(*structure.EXTRA_BYTES, len(data)) + data)
    kinds = [record.kind for record in vlrs]
    place = [*kinds, structure.EXTRA_BYTES].index(structure.EXTRA_BYTES)
    if place < len(vlrs):
        new[_DESCRIPTION] = [*vlrs.values()][place][_DESCRIPTION]
    others = [vlr for record, vlr in vlrs.items() if record.kind != structure.EXTRA_BYTES]
    others.insert(place, bytes(new))
    return others, [record for record in evlrs if record.kind != structure.EXTRA_BYTES]


def _append_evlrs(
    stream: BinaryIO, source: Source, evlrs: list[structure.Record], minor_version: int
) -> int:
    """Copies the records that follow the points, and returns where waveforms start, or else 0."""
    first, waveforms = stream.seek(0, io.SEEK_END), 0
    for record in evlrs:
        start = stream.seek(0, io.SEEK_END)
        with source.path.open("rb") as original:
            stream.writelines(structure.blocks(original, record.start, record.end))
        if record.is_waveforms:
            waveforms = start
            if minor_version >= 4:  # Its size leads to the next EVLR, and may have been wrong.
                _write_at(stream, start + _EVLR_SIZE, struct.pack("<Q", record.end - record.body))
    if minor_version >= 4 and evlrs:
        _write_at(stream, structure.EVLR_START, struct.pack("<QI", first, len(evlrs)))
    return waveforms


def _point_to_waveforms(stream: BinaryIO, start: int, are_external: bool) -> None:
    """Makes the header say where the copy has waveforms, if it has any."""
    (flags,) = structure.unpack(stream, structure.GLOBAL_ENCODING, "<B")
    flags &= ~(_INTERNAL_WAVEFORMS | _EXTERNAL_WAVEFORMS)
    flags |= _INTERNAL_WAVEFORMS if start else _EXTERNAL_WAVEFORMS if are_external else 0
    _write_at(stream, structure.GLOBAL_ENCODING, bytes([flags]))
    _write_at(stream, structure.WAVEFORM_START, struct.pack("<Q", start))


def _write_legacy_counts(stream: BinaryIO, header: Any) -> None:
    """Fills in the 32-bit counts of older programs, where LAS 1.4 has them. laspy leaves 0."""
    if header.point_count < 2**32 and header.point_format.id < _FIRST_EXTENDED_FORMAT:
        counts = [header.point_count, *header.number_of_points_by_return[:5]]
        _write_at(stream, structure.LEGACY_COUNTS, struct.pack("<6I", *counts))


def _write_at(stream: BinaryIO, offset: int, data: bytes) -> None:
    stream.seek(offset)
    stream.write(data)


def _can_reclassify(
    source: Source, destination: Path, dimensions: list[str], labels: LabelStream
) -> bool:
    """The coordinates must have been read before, since damage to them would not show here."""
    header, chunks = source.header, source.chunks
    follows = header.offset_to_point_data + 8 + np.cumsum([0, *(c.size or 0 for c in chunks)])
    return (
        dimensions == ["classification"]
        and destination.suffix.lower() == ".laz"
        and header.point_format.id in _LAYERED_FORMATS
        and parallel.pays_for(header.point_count)
        and source.bounds is not None
        and labels.sound_fields >= {*XYZ}
        and bool(chunks)
        and [chunk.offset for chunk in chunks] == follows[:-1].tolist()
        and all(chunk.points == CHUNK_POINTS for chunk in chunks[:-1])
        and chunks[-1].points <= CHUNK_POINTS
    )


def _reclassify(
    stream: BinaryIO, header: Any, destination: Path, source: Source, labels: LabelStream
) -> Any:
    """Writes the header and the points, and returns laspy's writer, which is closed."""
    count, start = source.header.point_count, source.header.offset_to_point_data
    sound = (source.fields[name].dimension for name in labels.sound_fields)
    # Layers that nobody has read yet are decoded all the same, so that damage is not passed on.
    layers = layers_of(None) & ~layers_of(filter(has_own_layer, sound))
    points = {"path": str(source.path), "start": start, "count": count, "layers": layers}
    points |= {
        "layer_count": layer_count(source.description),
        "old_record": source.description.hex(),
    }
    with open_writer(stream, header, destination, count, "reclassify", **points) as writer:
        for first in range(0, count, BATCH_POINTS):
            new = labels.take(min(BATCH_POINTS, count - first), count)
            check_fit(header.point_format, "classification", new.labels, new.field)
            writer.point_writer.compressor.compress_many(new.labels.astype(np.uint8))
        labels.finish()
        for name in (*_STATISTICS, *_SINCE_LAS_1_5 * (header.version.minor >= 5)):
            setattr(writer.header, name, getattr(source.header, name))
    return writer


def _external_waveforms(path: Path) -> list[Path]:
    """The files of waveforms that belong to the point file `path`."""
    found: dict[str, Path] = {}
    for suffix in _WAVEFORM_SUFFIXES:
        if path.with_suffix(suffix).is_file():  # Some file systems show it under both spellings.
            found.setdefault(suffix.lower(), path.with_suffix(suffix))
    return list(found.values())


def _copy_waveforms(files: list[Path], destination: Path) -> None:
    """Copies `files` to the name of `destination`, which must not have been replaced yet."""
    namesakes = [file for s in _POINT_SUFFIXES if (file := destination.with_suffix(s)).exists()]
    is_only_owner = namesakes and all(is_same_file(file, destination) for file in namesakes)
    with contextlib.ExitStack() as drafts:
        for file in files:
            target = destination.with_suffix(file.suffix)
            if target.exists():
                if is_same_file(file, target) or filecmp.cmp(file, target, shallow=False):
                    continue
                if not is_only_owner:
                    raise ValueError(
                        f"the copy of its waveforms would replace {target}, which holds others. "
                        "Move that file, or give the copy another name."
                    )
            with file.open("rb") as stream:
                shutil.copyfileobj(stream, drafts.enter_context(replacing(target)))
