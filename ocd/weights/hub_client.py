"""The client of the Hugging Face hub. It tells a file that is absent from a request that failed."""

import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import httpx

from ocd.errors import UserError, summarize_error

PROBE_TIMEOUT_SECONDS = 3  # after this, the cache answers if it can
MAX_TIMEOUT_SECONDS = 2_000_000  # httpcore2 2.19 fails to connect above 2**31 milliseconds
FP16_VARIANT = ".fp16."


class HubError(UserError):
    """A request failed. The message is the cause; callers add the model's name and a remedy."""


class HubRepository:
    """The files of one model repository. All of them come from the commit of the first."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision  # a branch, tag or commit; the commit once a file is found
        self._was_probed = False
        self._probe_error: Exception | None = None

    def find_file(self, *filenames: str) -> Path | None:
        """Returns the first of `filenames` that the repository has, or None if it has none.

        Raises `HubError` if neither the hub nor the cache can tell.
        """
        try:
            path = self._find_file(filenames)
        except Exception as error:  # httpx2, hf_xet and huggingface_hub share no base class
            raise HubError(_describe_error(error)) from error
        if path:
            self.revision = get_snapshot_directory(path).name
        return path

    def _find_file(self, filenames: Sequence[str]) -> Path | None:
        # For each name: a path, a marker if the hub has said that it is absent, or else None.
        entries = [
            huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision)
            for name in filenames
        ]
        index = next((i for i, entry in enumerate(entries) if isinstance(entry, str)), len(entries))
        cached = Path(str(entries[index])) if index < len(entries) else None
        is_conclusive = None not in entries[:index]
        if huggingface_hub.is_offline_mode() or (is_conclusive and _is_commit(self.revision)):
            return cached

        if error := self._probe_hub(filenames[0]):
            # Another layout holds the same values. The fp16 variant does not, and a run keeps it.
            if is_conclusive or (cached and FP16_VARIANT not in cached.name):
                return cached
            if not _is_worth_retrying(error):
                raise error
        return next(filter(None, map(self._download_file, filenames)), None)

    def _probe_hub(self, filename: str) -> Exception | None:
        """Returns the error of one request with no retries, or None if the hub answers."""
        if not self._was_probed:
            self._was_probed = True
            url = huggingface_hub.hf_hub_url(self.name, filename, revision=self.revision)
            try:
                huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_TIMEOUT_SECONDS)
            except Exception as error:
                self._probe_error = None if _is_not_found_error(error) else error
        return self._probe_error

    def _download_file(self, filename: str) -> Path | None:
        """Retries a failed request for about half a minute. Returns None if the file is absent."""
        # This setting, from the environment, overrides the argument `etag_timeout`.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
            )
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
            if _is_not_found_error(_unwrap_error(error)):
                return None
            raise


def get_snapshot_directory(path: Path) -> Path:
    """Returns the directory in the hub's cache that holds `path`. Its name is the commit."""
    return next(parent for parent in path.parents if parent.parent.name == "snapshots")


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def _unwrap_error(error: BaseException) -> BaseException:
    """`LocalEntryNotFoundError` stands for any failed request, which is its cause."""
    return (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error


def _is_not_found_error(error: BaseException) -> bool:
    """A mirror of the hub answers with a plain 404, without the hub's error code."""
    is_plain_404 = type(error) is HfHubHTTPError and error.response.status_code == 404
    return is_plain_404 or isinstance(error, RemoteEntryNotFoundError)


def _is_worth_retrying(error: BaseException) -> bool:
    """A slow or overloaded hub may answer later. No network, or a refusal, is reported at once."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return not isinstance(error, httpx.ConnectError | httpx.ProxyError)


def _describe_error(error: BaseException) -> str:
    error = _unwrap_error(error)
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        hint = "; a private or gated model needs `hf auth login`" if status in (401, 403) else ""
        return f"HTTP {status}{hint}"
    return f"{type(error).__name__}: {summarize_error(error)}"
