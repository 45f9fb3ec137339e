"""Parses `backbone.features`, for the Flax ViT and its PyTorch port."""

import re

from ocd.errors import UserError

FEATURE_PATTERN = re.compile(r"(tokens|keys)(?::([1-9][0-9]{0,3}))?")


def parse_features(text: str, depth: int) -> list[tuple[str, int]]:
    """Returns each feature's kind, `tokens`, `keys` or `normalized_tokens`, and its block's index.

    `text` counts blocks from 1, and the result from 0. `depth` is the number of blocks.
    """
    features = []
    for part in text.split(","):
        match = FEATURE_PATTERN.fullmatch(part.strip())
        if not match or int(match[2] or depth) > depth:
            raise UserError(
                f"backbone.features is '{text}', but each part must be tokens, keys, tokens:N or "
                f"keys:N, with N from 1 to {depth}."
            )
        kind = "normalized_tokens" if match[0] == "tokens" else match[1]
        features.append((kind, int(match[2] or depth) - 1))
    return features
