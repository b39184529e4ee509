"""Ways to damage a checkpoint, by the words that must name each."""

import json
import os

from tests.checkpoint.jobs import flip_byte


def make_newer(checkpoint):
    path = checkpoint / "manifest.json"
    path.write_text(json.dumps({"format": "moorage-checkpoint", "version": 2, "step": "other"}))


DAMAGE = {
    "fails its checksum": lambda path: flip_byte(path / "rank-00000.safetensors", -1),
    "has 5000 bytes": lambda path: os.truncate(path / "rank-00000.safetensors", 5000),
    "rank-00000.safetensors: No such": lambda path: (path / "rank-00000.safetensors").unlink(),
    "manifest.json: No such": lambda path: (path / "manifest.json").unlink(),
    "manifest is unreadable": lambda path: os.truncate(path / "manifest.json", 0),
    "format version 2, and this Moorage reads up to 1": make_newer,
}
