"""Loads what the `search` extra brings, and the models that it reads."""

import importlib
import os
from typing import Any

from moorage.errors import BadInputError
from moorage.units import printable


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BadInputError(f'{error}; run: pip install "moorage[search]"') from None


def pretrained(kind: str, flag: str, name: str, **options: object) -> Any:
    """`kind` is one of transformers' Auto classes. No code that comes with a model is run."""
    transformers = package("transformers")
    transformers.logging.disable_progress_bar()
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise BadInputError(f"{flag}={printable(name)}: no such folder")
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    # Each file format and each hub client has errors of its own.
    except Exception as error:
        fault = printable(" ".join(str(error).split()), 300)
        raise BadInputError(f"{flag}={printable(name)}: it cannot be loaded: {fault}") from None


def network(kind: str, flag: str, name: str, device: str | None) -> Any:
    """A model with all its weights, on `device`, or else on a GPU if there is one."""
    torch = package("torch")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        fault = printable(str(error).partition("\n")[0])
        raise BadInputError(f"--device={printable(device)}: {fault}") from None
    # Most CPUs are several times slower in 16 bits.
    dtype = torch.float32 if device == "cpu" else "auto"
    model, loading = pretrained(kind, flag, name, dtype=dtype, output_loading_info=True)
    # transformers would fill them with random numbers.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise BadInputError(
            f"{flag}={printable(name)}: it is another kind of model, with no {missing[0]}"
        )
    return model.to(device).eval()
