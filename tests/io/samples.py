"""Small files of every format, written here byte by byte so that they do not depend on ocnn."""

import io
import struct
import sys

import laspy
import lzf
import numpy as np

# A pyramid on a square base. Every coordinate is exact in float32 and on a centimetre grid.
XYZ = np.array([[0, 0, 0], [2.5, 0, 0], [2.5, 2.5, 0], [0, 2.5, 0], [1.25, 1.25, -3.75]])
FACES = [(0, 1, 2, 3), (0, 4, 1), (1, 4, 2), (2, 4, 3), (3, 4, 0)]
TRIANGLES = [(0, 1, 2), (0, 2, 3), *FACES[1:]]
INTENSITY = np.array([7, 0, 250, 31, 12])
MAP_ORIGIN = np.array([770_500.01, 6_277_550.02, 20.03])
ROWS = np.column_stack([XYZ, INTENSITY])


def text(rows, separator=" ", prefix=""):
    return "".join(prefix + separator.join(f"{v:g}" for v in row) + "\n" for row in rows)


def counted(faces):
    return [(len(face), *face) for face in faces]


def ply(encoding, faces=FACES):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment a pyramid\nelement vertex 5\n"
        "property float x\nproperty float y\nproperty float z\nproperty uchar scalar_Intensity\n"
        f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    if encoding == "ascii":
        return (header + text(ROWS) + text(counted(faces))).encode()
    order = ">" if "big" in encoding else "<"
    body = [struct.pack(f"{order}3fB", *xyz, i) for xyz, i in zip(XYZ, INTENSITY, strict=True)]
    body += [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces]
    return header.encode() + b"".join(body)


def pcd(encoding):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\n"
        f"COUNT 1 1 1 1\nWIDTH 1\nHEIGHT 5\nVIEWPOINT 1 2 3 1 0 0 0\nPOINTS 5\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + text(ROWS).encode()
    if encoding == "binary":
        return header + ROWS.astype("<f4").tobytes()
    stored = lzf.compress(ROWS.T.astype("<f4").tobytes(), 200)
    return header + struct.pack("<II", len(stored), 80) + stored


def las(point_format, compress, xyz=XYZ, origin=(0, 0, 0)):
    header = laspy.LasHeader(
        version="1.4" if point_format > 5 else "1.2", point_format=point_format
    )
    header.scales, header.offsets = np.full(3, 0.01), np.floor(origin)
    header.system_identifier, header.file_source_id = "survey", 17
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert-93"]'))
    header.add_extra_dim(laspy.ExtraBytesParams("Echo Width", "f4"))
    data = laspy.LasData(header)
    data.x, data.y, data.z = (xyz + origin).T
    data.intensity = data["Echo Width"] = np.resize(INTENSITY, len(xyz))
    data.classification = np.full(len(xyz), 2)
    data.withheld = np.arange(len(xyz)) % 2
    if point_format > 5:
        data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("notes", 7, "diary", b"flown in May")])
    stream = io.BytesIO()
    data.write(stream, do_compress=compress)
    return stream.getvalue()


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def ascii_stl():
    facets = "".join(
        f"facet normal 0 0 0\nouter loop\n{text(XYZ[list(t)], prefix='vertex ')}endloop\nendfacet\n"
        for t in TRIANGLES
    )
    return f"solid pyramid\n{facets}endsolid pyramid\n".encode()


def binary_stl():
    facets = [struct.pack("<12fH", 0, 0, 0, *XYZ[list(t)].flat, 0) for t in TRIANGLES]
    return b"solid, yet binary".ljust(80) + struct.pack("<I", len(facets)) + b"".join(facets)


WITH_INTENSITY = {
    "ascii.ply": ply("ascii"),
    "little.ply": ply("binary_little_endian", TRIANGLES),
    "big.ply": ply("binary_big_endian"),
    "ascii.pcd": pcd("ascii"),
    "binary.pcd": pcd("binary"),
    "compressed.pcd": pcd("binary_compressed"),
    "old.las": las(3, compress=False),
    "new.las": las(6, compress=False),
    "old.laz": las(3, compress=True),
    "new.laz": las(8, compress=True),
    "table.csv": f"X,Y,Z,Intensity\n{text(ROWS, ',')}".encode(),
    "counted.pts": f"5\n{text(ROWS)}".encode(),
    "records.npy": saved(np.save, np.rec.fromarrays(ROWS.T, names="x,y,z,intensity")),
    "arrays.npz": saved(np.savez_compressed, points=XYZ, intensity=INTENSITY),
    "kitti.bin": ROWS.astype("<f4").tobytes(),
    "nuscenes.pcd.bin": np.column_stack([ROWS, range(5)]).astype("<f4").tobytes(),
}
FILES = WITH_INTENSITY | {
    "bare.xyz": text(XYZ).encode(),
    "plain.npy": saved(np.save, XYZ),
    "mesh.off": f"OFF\n5 5 0\n{text(XYZ)}{text(counted(FACES))}".encode(),
    "mesh.obj": (
        text(XYZ, prefix="v ") + text([np.add(f, 1) for f in FACES], prefix="f ")
    ).encode(),
    "ascii.stl": ascii_stl(),
    "binary.stl": binary_stl(),
}
MESHES = [name for name in FILES if name.endswith((".ply", ".off", ".obj", ".stl"))]


def vertices(name):
    return XYZ[np.ravel(TRIANGLES)] if name.endswith(".stl") else XYZ


def use_batches_of(monkeypatch, rows):
    """Makes small files take the way of large ones."""
    for name, module in list(sys.modules.items()):
        if name.startswith("ocnn.io.") and hasattr(module, "BATCH_POINTS"):
            monkeypatch.setattr(module, "BATCH_POINTS", rows)
