"""The choices and limits that the schema shares with other code."""

DATASETS = (
    "synthetic",
    "folder",
    "coco",
    "voc",
    "movi_c",
    "movi_e",
    "clevrtex",
    "octscenes",
    "ffhq",
    "davis",
    "roboflow",
    "cvat",
    "label_studio",
    "fiftyone",
    "detections",
)
PRECISIONS = ("auto", "float32", "bfloat16")
# The values of `slots.start` that cluster the image.
CLUSTER_INITIALIZATIONS = ("clusters", "random_walk")
PROMPT_REGISTERS = ("prompt", "prompt_tail", "prompt_alone")
FINAL_RATE_FRACTION = 0.02  # of the peak learning rate, once a decay has ended
MAX_SLOTS = 256  # a palette PNG has no more colours
MAX_SEED = 2**32 - 1
MAX_GUIDANCE = 100
MAX_RESOLUTION = 1024
MAX_WIDTH = 2**16
MAX_DEPTH = 1024
