"""A dataset of colored squares, with their masks.

PYTHONPATH=examples ocd train --config=demo --config.data.name=custom_dataset:load_examples
"""

import numpy as np

SIZE = 32


def load_examples(split: str, count: int = 1000) -> list[dict[str, np.ndarray]]:
    """Returns `count` examples. Each split has its own seed, so they share no image."""
    rng = np.random.default_rng({"train": 0, "val": 1}[split])
    return [generate_example(rng) for _ in range(count)]


def generate_example(rng: np.random.Generator) -> dict[str, np.ndarray]:
    instances = np.zeros((SIZE, SIZE), np.int32)  # 0 is the background
    for instance_id in range(1, 4):
        y, x = rng.integers(0, SIZE - 10, size=2)
        instances[y : y + 10, x : x + 10] = instance_id
    colors = rng.integers(0, 256, (4, 3), np.uint8)
    return {"image": colors[instances], "instances": instances}
