"""A model's files in a directory, in a bucket or on the hub, fetched lazily."""

import re
from pathlib import Path
from typing import Any

from ocd.errors import UserError
from ocd.storage import to_path
from ocd.weights import vit_names
from ocd.weights.files import read_json
from ocd.weights.hub_client import HubError, HubRepository

HUB_PREFIX = "hf://"
HUB_NAME = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*?))?/?")

# The files of an export. The first four are the CODA authors' layout.
AUTHORS_CONFIG = "config.yaml"
ENCODER = "encoder/diffusion_pytorch_model.safetensors"
UNET = "unet/diffusion_pytorch_model.safetensors"
UNET_CONFIG = "unet/config.json"
CONFIG = "config.json"
OTHER_WEIGHTS = "model.safetensors"
BACKBONE = "backbone"
EXPORT_VERSION = 1


class ModelFiles:
    """`name` is a path, or hf://OWNER/REPOSITORY[@REVISION][/DIRECTORY]."""

    def __init__(self, name: object) -> None:
        self.directory = None if str(name).startswith(HUB_PREFIX) else to_path(name)
        self.name = str(self.directory or name)
        if not self.directory:
            if not (match := HUB_NAME.fullmatch(self.name)):
                raise UserError(f"{name} should have the form hf://OWNER/REPOSITORY/DIRECTORY.")
            repository, revision, directory = match.groups()
            self._repository = HubRepository(repository, revision)
            self._prefix = f"{directory}/" if directory else ""

    def find_file(self, *files: str) -> Path | None:
        """Returns the first of `files` that the model has, or None."""
        if self.directory:
            paths = (self.directory / file for file in files)
            return next((path for path in paths if path.is_file()), None)
        try:
            return self._repository.find_file(*(self._prefix + file for file in files))
        except HubError as error:
            raise self._make_fetch_error(str(error)) from error

    def get_file(self, file: str) -> Path:
        if path := self.find_file(file):
            return path
        if not self.directory:
            raise self._make_fetch_error(f"no {file} there or in the cache")
        hint = " Only safetensors are read, never pickles." if file.endswith(".safetensors") else ""
        raise UserError(f"{self.name} lacks {file}.{hint}")

    def _make_fetch_error(self, cause: str) -> UserError:
        return UserError(
            f"{self.name} could not be fetched from the Hugging Face hub ({cause}). Check the name "
            "and the connection, or download that directory elsewhere and give its local path."
        )


def read_description(files: ModelFiles) -> dict[str, Any] | None:
    """Returns an export's config.json, or None if `files` is not an export."""
    path = files.find_file(
        CONFIG, AUTHORS_CONFIG
    )  # offline, the cache may know of the second alone
    content = read_json(path) if path and path.name == CONFIG else {}
    if "export_version" not in content:
        return None
    if content["export_version"] != EXPORT_VERSION:
        raise UserError(f"A newer ocd wrote {files.name}. Upgrade ocd to open it.")
    if missing := {"config", "networks", "origin", "preprocessing", "step"} - content.keys():
        raise UserError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    return content


def resolve_backbone_source(files: ModelFiles, description: dict[str, Any]) -> str:
    """Returns the backbone's hub id, or the directory of the export's copy of a local one."""
    if (source := description["config"]["backbone"]["source"]) != BACKBONE:
        return source
    return str([files.get_file(f"{BACKBONE}/{file.name}") for file in vit_names.FILES][0].parent)
