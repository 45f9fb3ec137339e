"""The keys of the dataset and its views."""

from ocd.config.schema.constants import DATASETS
from ocd.config.schema.key import ConfigKey

DATA_KEYS = (
    ConfigKey(
        "data.name",
        "auto",
        "The dataset, `auto` to detect it from the layout of `data.dir`, or the import path of a "
        "function that returns the examples.",
        importable=True,
        choices=("auto", *DATASETS),
        resumable=True,
    ),
    ConfigKey(
        "data.kwargs",
        {},
        "The keyword arguments of a dataset that `data.name` imports.",
        resumable=True,
    ),
    ConfigKey("data.dir", "", "The dataset's directory, or one video file.", resumable=True),
    ConfigKey(
        "data.masks",
        "",
        "The directory of label masks for a `folder` dataset, by default `masks/` beside "
        "`images/`, or else a COCO-format annotation file.",
        resumable=True,
    ),
    ConfigKey(
        "data.size",
        224,
        "The size in pixels of the square image that the model takes.",
        range=(8, 4096),
        inherited=True,
    ),
    ConfigKey(
        "data.score_size",
        512,
        "The size in pixels at which masks are scored.",
        range=(8, 4096),
        inherited=True,
    ),
    ConfigKey(
        "data.crops",
        1,
        "The number of fixed crops per image, the centre first, or 0 for a new random crop each "
        "time.",
        range=(0, 1024),
    ),
    ConfigKey(
        "data.min_crop",
        0.6,
        "The smallest crop size, as a fraction of the image's short side.",
        range=(0.1, 1),
    ),
    ConfigKey("data.flip", True, "Whether training also uses each crop's mirror image."),
    ConfigKey(
        "data.held_out",
        0.1,
        "The fraction of a `folder` dataset that is kept for validation.",
        range=(0, 1),
    ),
    ConfigKey(
        "data.train_scenes", 20_000, "The number of training scenes of the `synthetic` dataset."
    ),
    ConfigKey(
        "data.val_scenes", 512, "The number of validation scenes of the `synthetic` dataset."
    ),
)
