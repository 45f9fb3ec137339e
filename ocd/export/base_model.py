"""How an export refers to its base, which it does not contain: a name, and checksums."""

import logging
from contextlib import suppress
from pathlib import Path

from ocd.checkpoints.export_reader import ExportReader
from ocd.checkpoints.loader import ModelLoader
from ocd.method.components import get_decoder_traits
from ocd.method.pretrained import PartFinder, Sources
from ocd.outputs.redaction import redact_paths
from ocd.storage import normalize_path
from ocd.weights import base_files, empty_prompt
from ocd.weights.directory_records import record_directory
from ocd.weights.hub import MissingFilesError

BASE_PARTS = {
    "prompt": empty_prompt.FILES,
    "vae": base_files.VAE_FILES,
    "unet": base_files.UNET_FILES,
}

log = logging.getLogger(__name__)


def resolve_schedule(loader: ModelLoader) -> None:
    """Adopts the base's noise schedule if it is available, or keeps Stable Diffusion 1.5's.

    When the denoiser is loaded, `ocd.load` adopts the real one and `ocd.pytorch` checks it.
    """
    base = loader.config.base
    if base.endswith("stable-diffusion-v1-5") and not _find_directory(base):
        return
    try:
        loader.adopt_base_schedule()
    except MissingFilesError as error:
        if isinstance(loader.source, ExportReader) and loader.source.from_authors:
            log.warning("The export assumes Stable Diffusion 1.5's noise schedule. %s", error)


def choose_base_name(loader: ModelLoader) -> str:
    """Returns the base's name. A hub id is kept, as `--base` only locates a local copy."""
    origins = [origin for part, origin in loader.pinned_origins.items() if part != "backbone"]
    base = next(
        (origin["source"] for origin in origins if origin["revision"]), loader.original_base
    )
    if base.startswith(("/", "~", "./")):
        base = loader.config.base
    if _find_directory(base) and loader.config.latent == "vae":
        log.warning(
            "The export does not contain its base, and names it %s. On another machine, load the "
            "export with --base=DIRECTORY.",
            _redact_base(base),
        )
    return _redact_base(base)


def pin_base(loader: ModelLoader, finder: PartFinder, base_name: str) -> Sources:
    """Returns the origin of each part of the base, with `base_name` as its source.

    A local base's directory is recorded in the cache, under each part's checksum.
    """
    sources = dict(loader.pinned_origins)
    directory = None
    # Files under `--base` may not be the hub's byte for byte, so they set no new checksum.
    if base_name == _redact_base(loader.config.base):
        directory = _find_directory(loader.config.base)
        if directory and get_decoder_traits(loader.config).is_pretrained:
            _hash_unpinned_parts(loader, finder)
        sources |= finder.sources
    sources = {part: dict(origin) for part, origin in sources.items() if part != "backbone"}
    for origin in sources.values():
        origin["source"] = base_name
        if directory:
            record_directory(base_name, origin["sha256"], directory)
    return sources


def _hash_unpinned_parts(loader: ModelLoader, finder: PartFinder) -> None:
    """Adds unpinned parts to `finder.sources`, as an authors' checkpoint has no checksums."""
    for part, files in BASE_PARTS.items():
        if part not in loader.pinned_origins and part not in finder.sources:
            with suppress(MissingFilesError):  # an export does not need a complete base
                finder(part, files)


def _find_directory(base: str) -> Path | None:
    """Returns the absolute path of `base`, or None if it is not a local directory."""
    directory = Path(base).expanduser()
    return normalize_path(directory) if base and directory.is_dir() else None


def _redact_base(base: str) -> str:
    return redact_paths(str(_find_directory(base) or base))
