"""The flags that only `ocd track` has."""

import argparse

from ocd.cli.flag_types import parse_local_path


def add_track_flags(track: argparse.ArgumentParser) -> None:
    track.add_argument(
        "videos",
        metavar="VIDEO_OR_FRAME_DIRECTORY",
        nargs="+",
        type=parse_local_path,
        help="video files, animated images or directories of frames",
    )
    track.add_argument(
        "--out", required=True, type=parse_local_path, help="the directory to write into"
    )
    track.add_argument(
        "--stride", type=int, default=1, metavar="N", help="track every Nth frame (default: 1)"
    )
