"""Writes synthetic files in each dataset's layout."""

import json
import zlib

import numpy as np
from PIL import Image
from support import make_image, write_coco, write_photos
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_datasets.proto import tf_example_pb2

from ocd.config import default_config
from ocd.data.datasets import find_builder
from ocd.data.images import encode_png
from ocd.data.sources import voc
from ocd.visualization.overlays import render_palette_image

MASK = np.tile(np.repeat(np.uint8([0, 1, 2, 3]), 2), (8, 1))
OBJECTS = [
    {"index": index, "shape": shape, "material": material, "rotation": index * np.pi / 2}
    for index, shape, material in [(3, "cube", "b"), (1, "monkey", "a"), (2, "monkey", "b")]
]
SCENE = "clevrtex_full/49/CLEVRTEX_full_049001"
SEGMENTS = "segments/4900-4999"


def make_builder(root, split, name="auto", size=6, **overrides):
    data = default_config().data
    data.update(name=name, dir=str(root), size=size, **overrides)
    return find_builder(data, split)


def list_record_names(records):
    return [record["name"].decode() for record in records]


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_clevrtex(root, numbers=(47_999, 48_000, 48_999, 49_000, 49_001), variant="full"):
    for number in numbers:
        stem = root / f"clevrtex_{variant}/{number // 1000}/CLEVRTEX_{variant}_{number:06}"
        for suffix in ("", "_albedo_0001", "_depth_0001"):
            save_image(
                make_image(number + len(suffix), 8, 8).convert("RGBA"),
                stem.with_name(f"{stem.name}{suffix}.png"),
            )
        render_palette_image(MASK).save(f"{stem}_flat.png")
        stem.with_suffix(".json").write_text(json.dumps({"objects": OBJECTS}))
    return root


def write_octscenes(root):
    for name in (f"{scene}_{frame:02}.png" for scene in (4899, 4900) for frame in range(60)):
        save_image(make_image(int(name[:4]), 8, 8), root / "image" / name)
        if name.startswith("4900"):
            save_image(Image.fromarray(MASK), root / SEGMENTS / name)
    save_image(Image.new("I;16", (8, 8)), root / "depth/4898_59.png")
    return root


def write_ffhq(root, numbers=(59_998, 59_999, 60_000, 64_999, 65_000, 65_001, 65_002), flat=False):
    for number in numbers:
        directory = root if flat else root / f"images1024x1024/{number - number % 1000:05}"
        save_image(make_image(number, 32, 32), directory / f"{number:05}.png")
    return root


def write_voc(root, images="JPEGImages", lists="ImageSets/Segmentation", val_name="v"):
    """Image v has two objects of one class, a third of another, and a void line."""
    for directory in (images, lists, *voc.MASK_DIRECTORIES):
        (root / directory).mkdir(parents=True)
    for seed, name in enumerate([*"abc", val_name]):
        make_image(seed, 40, 40).save(root / images / f"{name}.jpg")
    for name, text in {"train": "a\n", "trainaug": "a\nb\nc\n", "val": f"{val_name}\n"}.items():
        (root / lists / f"{name}.txt").write_text(text)
    for directory, ids in zip(voc.MASK_DIRECTORIES, ([0, 1, 2, 3], [0, 15, 15, 7]), strict=True):
        mask = np.tile(np.repeat(np.uint8(ids), 10), (40, 1))
        mask[:4] = 255
        render_palette_image(mask).save(root / directory / f"{val_name}.png")
    return root


def make_square(left, top, size, **fields):
    """Returns a COCO annotation whose polygon covers exactly this square."""
    right, bottom = left + size, top + size
    polygon = [left, top, right, top, right, bottom, left, bottom]
    return {"category_id": 1, "iscrowd": 0, "segmentation": [polygon]} | fields


def write_coco_subset(path, image_directory, names, annotations=None, prefix="", **image_fields):
    """Writes a 16 x 16 image for each name, and a COCO file that gives each the `annotations`."""
    annotations = [make_square(2, 2, 8)] if annotations is None else annotations
    content = {"images": [], "annotations": []}
    for index, name in enumerate(names):
        save_image(make_image(zlib.crc32(name.encode()), 16, 16), image_directory / name)
        entry = {"id": index, "file_name": prefix + name, "width": 16, "height": 16}
        content["images"].append(entry | image_fields)
        for annotation in annotations:
            ids = {"id": 101 + len(content["annotations"]), "image_id": index}
            content["annotations"].append(ids | annotation)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_davis(root, subsets, mask=MASK):
    """Writes two frames of each sequence. `subsets` maps a list's name to its sequences."""
    (root / "ImageSets/2017").mkdir(parents=True)
    for subset, sequences in subsets.items():
        (root / f"ImageSets/2017/{subset}.txt").write_text("\n".join(sequences))
        for name in (f"{sequence}/{frame:05}" for sequence in sequences for frame in range(2)):
            save_image(
                make_image(zlib.crc32(name.encode()), 8, 8), root / f"JPEGImages/480p/{name}.jpg"
            )
            save_image(render_palette_image(mask), root / f"Annotations/480p/{name}.png")
    return root


def make_movi_video(number, frames=2):
    rng = np.random.default_rng(number)
    return {
        "video": [make_image(10 * number + frame, 8, 8) for frame in range(frames)],
        "segmentations": [np.roll(MASK, frame, axis=1) for frame in range(frames)],
        "category": rng.integers(17, size=3),
        "image_positions": rng.random((3, frames, 2), np.float32),
        "bboxes_3d": rng.random((3, frames, 8, 3), np.float32),
    }


MOVI_VIDEOS = {"train": [0, 1], "validation": [2, 3, 4]}


def write_movi_frames(root):
    for split, numbers in MOVI_VIDEOS.items():
        for number, video in zip(numbers, map(make_movi_video, numbers), strict=True):
            for frame, image in enumerate(video["video"]):
                stem = root / f"{split}/{number:08}/{frame:08}"
                save_image(image, stem.with_suffix(".jpg"))
                Image.fromarray(video["segmentations"][frame]).save(f"{stem}_mask.png")
                objects = {key: video[key][:, frame] for key in ("image_positions", "bboxes_3d")}
                objects = {
                    k: v.tolist() for k, v in (objects | {"category": video["category"]}).items()
                }
                stem.with_name(f"{stem.name}_instances.json").write_text(json.dumps(objects))
    return root


def write_kubric(root, name="movi_e", edit=lambda video: video):
    """TensorBoard writes the TFRecords. Each split has two shards."""
    directory = root / name / "256x256/1.0.0"
    directory.mkdir(parents=True)
    for split, numbers in MOVI_VIDEOS.items():
        for shard, part in enumerate([numbers[:1], numbers[1:]]):
            with open(directory / f"{name}-{split}.tfrecord-{shard:05}-of-00002", "wb") as file:
                for number in part:
                    video = edit(make_movi_video(number))
                    example = tf_example_pb2.Example()
                    features = example.features.feature
                    features["metadata/video_name"].bytes_list.value.append(b"%d" % number)
                    for key in ("video", "segmentations"):
                        features[key].bytes_list.value.extend(
                            encode_png(np.asarray(x)) for x in video[key]
                        )
                    features["instances/category"].int64_list.value.extend(video["category"])
                    for key in ("image_positions", "bboxes_3d"):
                        features[f"instances/{key}"].float_list.value.extend(video[key].ravel())
                    RecordWriter(file).write(example.SerializeToString())
    splits = [{"name": k, "shardLengths": ["1", str(len(v) - 1)]} for k, v in MOVI_VIDEOS.items()]
    (directory / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    return root


WRITERS = {
    "voc": write_voc,
    "coco": write_coco,
    "movi_c": write_movi_frames,
    "movi_e": write_kubric,
    "clevrtex": lambda root: write_clevrtex(root, [0, 1, *range(49_000, 49_003)]),
    "octscenes": write_octscenes,
    "ffhq": write_ffhq,
    "auto": lambda root: write_photos(root, 6),
}
