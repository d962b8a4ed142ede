"""Tiny generated copies of the layouts in which the data sets are published."""

import io
import json
from pathlib import Path

import numpy as np

from tests.io import samples

PROJECTS = Path(__file__).parents[2] / "projects"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def ball(seed, count=150):
    """Points and normals of a sphere that fits a cube of side 1."""
    normals = np.random.default_rng(seed).normal(size=(count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return (0.4 * normals).astype("f4"), normals.astype("f4")


def ply(columns, faces=()):
    """`columns` maps declarations such as "float x" to their values."""
    rows = np.column_stack(list(columns.values()))
    header = ["ply", "format ascii 1.0", f"element vertex {len(rows)}"]
    header += [f"property {declaration}" for declaration in columns]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header"]
    return "\n".join(header) + "\n" + samples.text(rows) + samples.text(samples.counted(faces))


def floats(names, values):
    return dict(zip((f"float {name}" for name in names.split()), values.T, strict=True))


def modelnet40(raw):
    for name, stretch in (("cone", [1, 1, 30]), ("bench", [30, 1, 1])):
        for number, split in ((1, "train"), (2, "train"), (117, "train"), (200, "test")):
            body = samples.text(samples.XYZ * stretch) + samples.text(
                samples.counted(samples.FACES)
            )
            keyword = "OFF" if number == 2 else "OFF\n"
            put(raw / name / split / f"{name}_{number:04}.off", f"{keyword}5 5 0\n{body}")


def shapenet_part(raw):
    """Bags (parts 4 and 5) have one test shape, and mugs (36 and 37) have two."""
    splits = {"train": [], "val": [], "test": []}
    for synset, first, shapes in (("02773838", 4, 3), ("03797390", 36, 4)):
        for seed, split in enumerate(["train", "val", "test", "test"][:shapes]):
            xyz, normals = ball(seed)
            table = io.StringIO()
            np.savetxt(table, np.column_stack([xyz, normals, first + (xyz[:, 1] > 0)]), "%.6f")
            put(raw / synset / f"shape{seed}.txt", table.getvalue())
            splits[split].append(f"shape_data/{synset}/shape{seed}")
    for split, entries in splits.items():
        put(raw / "train_test_split" / f"shuffled_{split}_file_list.json", json.dumps(entries))


def scannet(raw):
    """Each scene is a floor of 8 by 8 vertices, labelled as floor, wall, ceiling and nothing."""
    xyz = np.array([(x, y, 0) for x in range(8) for y in range(8)]) * 0.2
    faces = [(i, i + 8, i + 9, i + 1) for i in range(56) if i % 8 < 7]
    colors = {f"uchar {name}": np.arange(64) * 3 for name in ("red", "green", "blue", "alpha")}
    for split, numbers in (("train", [0, 1]), ("val", [2]), ("test", [707])):
        scenes = [f"scene{number:04}_00" for number in numbers]
        put(raw / f"scannetv2_{split}.txt", "\r\n".join(scenes) + "\r\n\r\n")
        for scene in scenes:
            folder = raw / ("scans_test" if split == "test" else "scans") / scene
            columns = floats("x y z", xyz) | colors
            put(folder / f"{scene}_vh_clean_2.ply", ply(columns, faces))
            if split != "test":
                labelled = columns | {"ushort label": np.repeat([2, 1, 22, 0], 16)}
                put(folder / f"{scene}_vh_clean_2.labels.ply", ply(labelled, faces))


def semantic_kitti(raw):
    """Road, a moving car with an instance number, and lane markings, which are ignored."""
    labels = np.repeat([40, 252 + (7 << 16), 60], 20).astype("<u4")
    for sequence in range(12):
        scan = np.random.default_rng(sequence).uniform([-60, -60, -2, 0], [60, 60, 2, 1], (60, 4))
        folder = raw / f"{sequence:02}"
        put(folder / "velodyne" / "000000.bin", scan.astype("<f4").tobytes())
        put(folder / "poses.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n")
        if sequence < 11:
            put(folder / "labels" / "000000.label", labels.tobytes())


def autoencoder(raw):
    for split, seeds in (("train", [0, 1]), ("test", [2])):
        put(raw / "filelist" / f"{split}.txt", "".join(f"02691156/m{seed}\n" for seed in seeds))
        for seed in seeds:
            xyz, normals = (values.astype("f2") for values in ball(seed))
            archive = samples.saved(np.savez, points=xyz, normals=normals)
            put(raw / "points.npz" / "02691156" / f"m{seed}.npz", archive)


def completion(raw):
    for split, seeds in (("train", [0, 1]), ("test", [2])):
        put(raw / f"filelist_{split}.txt", "".join(f"chair/m{seed}.npz 0\n" for seed in seeds))
        for seed in seeds:
            columns = floats("x y z nx ny nz", np.hstack(ball(seed)))
            put(raw / "shape.ply" / "chair" / f"m{seed}.ply", ply(columns))
    put(raw / "filelist_test_scans.txt", "chair/s0.ply 0\n")
    put(raw / "test.scans.ply" / "chair" / "s0.ply", ply(floats("x y z", ball(3)[0] * 10 + 500)))
