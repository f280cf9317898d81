"""Resolves a model's files from a directory, the Hugging Face cache or a download."""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from sennit.actors import BadRequest, Unavailable

from ..util.extras import import_extra

_ALLOW_PATTERNS = ["*.json", "*.jinja", "*.safetensors"]
# Some repositories contain duplicates of the weights in other formats.
_IGNORE_PATTERNS = ["*/*", "consolidated*"]
_ANSI_ERASE_BELOW = "\r\x1b[J"


def resolve_model_directory(source: str, revision: str | None) -> Path:
    """Return the absolute directory of `source`, which is a path or a repository ID.

    Raises:
        BadRequest: `source` does not exist, is inaccessible or lacks a required file.
        Unavailable: The download failed.
    """
    directory = Path(source).expanduser()
    if not directory.exists():
        directory = _fetch_snapshot(source, revision)
    if missing_file := _find_missing_file(directory):
        raise BadRequest(f"{source} is not a supported chat model: it has no {missing_file}.")
    return directory.resolve()


def _fetch_snapshot(repo_id: str, revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "local")
    errors = import_extra("huggingface_hub.errors", "local")
    hub.logging.set_verbosity_error()
    download_snapshot = partial(
        hub.snapshot_download,
        repo_id,
        revision=revision,
        allow_patterns=_ALLOW_PATTERNS,
        ignore_patterns=_IGNORE_PATTERNS,
    )
    try:
        # Check the cache first, so that a downloaded model needs no network access.
        with suppress(errors.LocalEntryNotFoundError):
            directory = Path(download_snapshot(local_files_only=True))
            if not _find_missing_file(directory):
                return directory
        hub.model_info(repo_id, revision=revision)
        print(f"Downloading {repo_id}. This happens once.", file=sys.stderr)
        directory = Path(download_snapshot())
        if sys.stderr.isatty():
            # The download leaves the cursor between its progress bars.
            print(_ANSI_ERASE_BELOW, end="", file=sys.stderr)
        return directory
    except errors.GatedRepoError:
        raise BadRequest(
            f"Repository {repo_id} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise BadRequest(f"Repository {repo_id} has no revision {revision!r}.") from None
    except errors.HFValidationError, errors.RepositoryNotFoundError:
        raise BadRequest(
            f"{repo_id!r} is neither a directory nor a repository on Hugging Face. A repository ID "
            "has the form OWNER/MODEL, and a private repository requires HF_TOKEN."
        ) from None
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise Unavailable(f"{repo_id} is not cached, and its download failed. {cause}") from None


def _find_missing_file(directory: Path) -> str | None:
    required_files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    if (index_path := directory / "model.safetensors.index.json").exists():
        required_files += json.loads(index_path.read_bytes())["weight_map"].values()
    elif not any(directory.glob("*.safetensors")):
        required_files.append("model.safetensors")
    return next((name for name in required_files if not (directory / name).exists()), None)
