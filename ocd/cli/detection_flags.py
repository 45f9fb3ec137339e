"""The flags that only `ocd detect` and `ocd search` have."""

import argparse
import re

from ocd.cli.flag_types import parse_local_path


def add_detection_flags(detect: argparse.ArgumentParser, search: argparse.ArgumentParser) -> None:
    detect.add_argument("--crops", action="store_true", help="also write each object, with alpha")
    detect.add_argument(
        "--min_score",
        type=float,
        default=0.0,
        help="omit objects with a lower score, from 0 to 1 (default: %(default)g)",
    )
    search.add_argument(
        "directory", metavar="DIR", type=parse_local_path, help="the output of `ocd detect`"
    )
    search.add_argument(
        "image", metavar="IMAGE", type=parse_local_path, help="the image with the query object"
    )
    search.add_argument(
        "--at",
        required=True,
        type=_parse_pixel,
        metavar="X,Y",
        help="a pixel of the query object, from the top left corner of the upright image",
    )
    search.add_argument(
        "--count", type=int, default=20, help="the number of results (default: %(default)d)"
    )
    search.add_argument("--json", action="store_true", help="print one JSON object")
    search.add_argument(
        "--out",
        type=parse_local_path,
        help="a directory for the page, or an .html file (default: searches/, in DIR)",
    )
    group = search.add_argument_group(
        "model", "The model is loaded only for an IMAGE that is not among those of DIR."
    )
    group.add_argument("--model", help="the location of the model that wrote DIR, if it has moved")
    group.add_argument("--backbone", help="the location of its backbone, if that has moved")
    group.add_argument(
        "--trust_code",
        action="store_true",
        help="import the modules that the model's config names, which runs their code",
    )


def _parse_pixel(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*,\s*(\d+)\s*", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a pixel. Give X,Y, as in --at=120,80")
    return int(match[1]), int(match[2])
