"""Finds a model's config.json: a file, a folder, or a name on the Hugging Face hub."""

import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from moorage.errors import BadInputError
from moorage.llm.advice.fields import Fields
from moorage.llm.advice.quantisation import KEYS
from moorage.tables.source import TooLargeError, open_text
from moorage.units import printable

# A list of experts to leave unquantised can take some megabytes.
_MAX_BYTES = 32 << 20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_PAGE = "https://huggingface.co/"
_WEIGHTS = (".safetensors", ".bin", ".pt")


class Source(NamedTuple):
    config: dict[str, Any]
    # What to give `vllm serve`. None for a config with no weights beside it.
    model: str | None


def find(given: str) -> Source:
    path = Path(given)
    if not given:
        raise BadInputError("give a config.json, its folder, or a model's name")
    if os.path.isdir(given):
        path /= "config.json"
    elif given != "-" and not os.path.lexists(given):
        name = given.removeprefix(_HUB_PAGE).rstrip("/")
        if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
            raise BadInputError(f"{printable(given)}: no such file or folder")
        return _from_hub(name)
    if path.suffix in (".gguf", *_WEIGHTS):
        raise BadInputError(f"{printable(given)}: these are weights; give the model's config.json")
    config = _read(path)
    if path.name == "config.json":
        config = _with_side_file(config, path.with_name)
        if os.path.isdir(given) or any(any(path.parent.glob(f"*{end}")) for end in _WEIGHTS):
            # Not resolved: the files in the hub's cache are links to one folder of blobs.
            folder = os.path.abspath(path.parent)
            return Source(config, folder if folder.isprintable() else None)
    # Not `_name_or_path`: a tuned or quantised copy keeps the name of the model that it came from.
    return Source(config, None)


def _read(path: Path) -> dict[str, Any]:
    try:
        with open_text(str(path), _MAX_BYTES) as (text, _):
            # Not msgspec, since transformers writes Infinity and NaN.
            config = json.loads(text.read())
        if not isinstance(config, dict):
            raise BadInputError("it is not a JSON object")
    except TooLargeError:
        raise BadInputError(f"{printable(str(path))}: too large for a config.json") from None
    except BadInputError as error:
        raise BadInputError(f"{printable(str(path))}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{printable(str(path))}: it is not JSON ({error})") from None
    return config


def _with_side_file(config: dict[str, Any], beside: Callable[[str], Path | None]) -> dict[str, Any]:
    """NVIDIA's ModelOpt says in a file of its own that the weights are quantised."""
    if Fields(config).has(*KEYS):
        return config
    path = beside("hf_quant_config.json")
    if path is None or not os.path.exists(path):
        return config
    said = Fields(_read(path), f"{path.name}: ").part("quantization")
    return config | {KEYS[0]: {**said.values, "quant_method": "modelopt"}}


def _from_hub(name: str) -> Source:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise BadInputError(
            f'{name}: no such file or folder; for hub models, run: pip install "moorage[llm]"'
        ) from None
    # It warns of each retry, and of a missing token.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    def optional(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except Exception:
            return None

    try:
        path = Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        why = "it is gated on the hub; accept its terms there, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        why = "no such file, folder or model on the hub; for a private model, set HF_TOKEN"
    except errors.LocalEntryNotFoundError:
        why = "no such file or folder, and the hub did not give it; pass its config.json instead"
    except errors.EntryNotFoundError:
        why = "it has no config.json on the hub"
    # Its HTTP library's errors pass through, and that library has changed between releases.
    except Exception as error:
        why = f"no such file or folder, and the hub says: {printable(str(error).strip(), 120)}"
    else:
        return Source(_with_side_file(_read(path), optional), name)
    raise BadInputError(f"{name}: {why}")
