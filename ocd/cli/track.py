"""`ocd track`: writes masks whose ids persist, overlay videos and a table of tracks."""

from argparse import Namespace

from threadpoolctl import threadpool_limits

from ocd.cli.arguments import get_encode_options, load_model
from ocd.config.validation import check_integer
from ocd.data.videos import MAX_STRIDE
from ocd.outputs.video_naming import assign_video_names


def run_command(args: Namespace) -> None:
    check_integer("--stride", args.stride, 1, MAX_STRIDE)
    videos = assign_video_names(args.videos)
    model = load_model(args)

    from ocd.cli.video_files import track_videos

    options = get_encode_options(args)
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin, which slows the model's threads
        track_videos(model, videos, args.out, args.overwrite, args.stride, **options)
