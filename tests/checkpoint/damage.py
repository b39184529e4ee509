"""Ways to damage a checkpoint, or one rank's shard of it, by the words that must name each."""

import json
import os

from tests.checkpoint.jobs import flip_byte


def make_newer(checkpoint, rank=0):
    path = checkpoint / "manifest.json"
    path.write_text(json.dumps({"format": "moorage-checkpoint", "version": 2, "step": "other"}))


def _to_shard(harm):
    return lambda checkpoint, rank=0: harm(checkpoint / f"rank-{rank:05d}.safetensors")


def _to_manifest(harm):
    return lambda checkpoint, rank=0: harm(checkpoint / "manifest.json")


DAMAGE = {
    "fails its checksum": _to_shard(lambda path: flip_byte(path, -1)),
    "has 5000 bytes": _to_shard(lambda path: os.truncate(path, 5000)),
    "rank-00000.safetensors: No such": _to_shard(os.unlink),
    "manifest.json: No such": _to_manifest(os.unlink),
    "manifest is unreadable": _to_manifest(lambda path: os.truncate(path, 0)),
    "format version 2, and this Moorage reads up to 1": make_newer,
}
