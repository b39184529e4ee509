"""`moorage ckpt`, run as a user runs it."""

import json
import os
import random
import resource
import subprocess
import sys
import zipfile
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.checkpoint.damage import DAMAGE
from tests.checkpoint.jobs import checkpoints, flip_byte
from tests.checkpoint.states import bits, filled, save
from tests.support import moorage

LOADERS = {"safetensors": load_file, "pt": lambda path: torch.load(path, weights_only=True)}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "ckpt"


def ckpt(*arguments, status=0):
    done = moorage("ckpt", *arguments)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def ckpt_json(*arguments, status=0):
    return json.loads(ckpt(*arguments, "--json", status=status).stdout)


def statuses(*arguments, status=0):
    found = ckpt_json(*arguments, status=status)["checkpoints"]
    return [(each["step"], each["status"]) for each in found]


def save_steps(folder, *steps):
    for step in steps:
        save(folder, step, filled(step))


def tied_model():
    model = nn.Sequential(nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Linear(8, 50))
    model[2].weight = model[0].weight
    return model


def test_list_is_newest_first_and_claims_nothing_that_it_has_not_read(folder):
    save_steps(folder, 20, 10)
    flip_byte(checkpoints(folder)[1] / "rank-00000.safetensors", -1)
    newest, _ = found = ckpt_json("list", folder)["checkpoints"]
    assert [(each["step"], each["status"]) for each in found] == [
        (10, "unverified"),
        (20, "unverified"),
    ]
    assert (newest["name"], newest["ranks"]) == (checkpoints(folder)[1].name, 1)
    assert newest["size_bytes"] == 4096 + 8000
    assert "11.8 KiB" in ckpt("list", folder).stdout
    assert statuses("verify", folder, status=1) == [(10, "damaged"), (20, "whole")]
    assert statuses("verify", folder, "--step", 20) == [(20, "whole")]
    assert statuses("verify", checkpoints(folder)[0]) == [(20, "whole")]


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_named_and_export_falls_back_unless_it_is_pinned(folder, tmp_path, fault):
    save_steps(folder, 1, 2)
    DAMAGE[fault](newest := checkpoints(folder)[1])
    damaged, whole = ckpt_json("verify", folder, status=1)["checkpoints"]
    assert fault in damaged["faults"][0]
    assert damaged["status"] == ("newer" if "version" in fault else "damaged")
    assert whole["status"] == "whole"
    if "checksum" not in fault:
        assert fault in ckpt("list", folder, status=1).stdout
    out = tmp_path / "out.safetensors"
    assert fault in ckpt("export", folder, out, "--step", 2, status=1).stderr
    assert os.listdir(tmp_path) == ["ckpt"]
    warning = ckpt("export", folder, out).stderr
    assert newest.name in warning and fault in warning
    assert (load_file(out)["x"] == 1).all()


def test_verify_names_every_damaged_file(folder):
    save(folder, 1, {"real": np.ones(3), "complex": np.ones(3, complex)})
    for path in checkpoints(folder)[0].glob("rank-*"):
        flip_byte(path, -1)
    assert ckpt("verify", folder, status=1).stdout.count("fails its checksum") == 2


def test_folder_without_checkpoints_lists_but_does_not_verify(tmp_path):
    assert statuses("list", tmp_path) == statuses("verify", tmp_path, status=1) == []
    assert "has no checkpoint" in ckpt("export", tmp_path, tmp_path / "a.pt", status=1).stderr


@pytest.mark.parametrize("suffix", LOADERS)
def test_exported_model_loads_strictly_without_moorage(folder, tmp_path, suffix):
    model, out = tied_model(), tmp_path / f"model.{suffix}"
    model(torch.arange(50))
    save(folder, 5, {"wrapped": nn.ModuleDict({"module": model}), "net/a": model, "epoch": 2})
    for key in ("net/a", "wrapped/module"):
        done = ckpt_json("export", folder, out, "--key", key, "--force")
        assert (done["step"], done["tensors"], done["size_bytes"]) == (5, 8, out.stat().st_size)
        fresh, state = tied_model(), LOADERS[suffix](out)
        fresh.load_state_dict(state)
        assert bits(fresh.state_dict()) == bits(model.state_dict())
        if suffix == "pt":
            assert state._metadata == model.state_dict()._metadata
            assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()


def test_torch_file_resumes_an_optimizer_and_can_be_mapped(folder, tmp_path):
    def training():
        model = nn.Linear(3, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        state["schedule"].step()
        return bits([each.state_dict() for each in state.values()])

    train(state := training())
    save(folder, 1, state)
    ckpt("export", folder, out := tmp_path / "all.pt")
    assert zipfile.ZipFile(out).testzip() is None
    loaded, fresh = torch.load(out, weights_only=True, mmap=True), training()
    assert {tensor.data_ptr() % 64 for tensor in loaded["model"].values()} == {0}
    for name, each in fresh.items():
        each.load_state_dict(loaded[name])
    assert train(fresh) == train(state)


def test_every_dtype_and_plain_value_is_exported_without_importing_torch(folder, tmp_path):
    kinds = "bool uint8 int8 int16 int32 int64 uint16 uint64 float16 bfloat16 float64 complex64"
    tensors = {
        name: torch.rand(2, 3).mul(9).to(getattr(torch, name))
        for name in [*kinds.split(), "float8_e4m3fn"]
    } | {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 2), "also empty": torch.empty(0, 2)}
    plain = [None, True, -(2**70), 128, float("inf"), "é", 1j, b"\xff", bytearray(b"a"), {1}, ()]
    plain += [Counter("aa"), {(1, 2): []}]
    changed = [np.arange(3), np.float32(0.5), deque([1]), Path("/a"), random.Random(1)]
    save(folder, 1, tensors | {"plain": plain, "changed": changed})
    for suffix in LOADERS:
        command = [sys.executable, "-X", "importtime", "-m", "moorage", "ckpt", "export", folder]
        done = subprocess.run([*command, tmp_path / f"a.{suffix}"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        imported = {line.split()[-1] for line in done.stderr.splitlines()}
        assert "numpy" in imported and "torch" not in imported
        assert ("only arrays: plain, changed/1" in done.stdout) == (suffix == "safetensors")
    changed = [torch.arange(3), 0.5, [1], "/a", random.Random(1).getstate()]
    assert bits(LOADERS["pt"](tmp_path / "a.pt")) == bits(
        tensors | {"plain": plain, "changed": changed}
    )
    assert bits(sorted(load_file(tmp_path / "a.safetensors").items())) == bits(
        sorted((tensors | {"changed/0": changed[0]}).items())
    )


@pytest.mark.parametrize("suffix", LOADERS)
def test_export_holds_far_less_than_the_state(folder, tmp_path, suffix):
    size_bytes, out = 160 << 20, tmp_path / f"large.{suffix}"
    save(folder, 1, {"x": (large := torch.arange(size_bytes // 8))})
    code = (
        "import atexit, moorage.cli.main as cli; "
        "atexit.register(lambda: print(open('/proc/self/status').read())); cli.main()"
    )
    shown = subprocess.check_output([sys.executable, "-c", code, "ckpt", "export", folder, out])
    assert int(shown.split(b"VmHWM:")[1].split()[0]) << 10 < 0.6 * size_bytes
    assert torch.equal(LOADERS[suffix](out)["x"], large)


def test_bad_input_is_named_and_nothing_is_written_or_replaced(folder, tmp_path):
    save(folder, 1, {"model": nn.Linear(2, 2), "names": np.array(["a"]), "epoch": 3})
    (mine := tmp_path / "mine.pt").write_text("mine")
    shard, new = checkpoints(folder)[0] / "rank-00000.safetensors", tmp_path / "new.safetensors"
    for arguments, fault in [
        (["list", tmp_path / "absent"], "No such file"),
        (["verify", mine], "Not a directory"),
        (["verify", folder, "--step", 9], "there are 1"),
        (["export", folder, tmp_path / "a.npz"], ".safetensors, .pt"),
        (["export", folder, mine], "--force"),
        (["export", folder, mine, "--force"], "names: torch.load cannot take"),
        (["export", folder, shard, "--force"], "inside a checkpoint"),
        (["export", folder, tmp_path / "absent/a.pt"], "cannot write"),
        (["export", folder, new], "names: safetensors has no dtype"),
        (["export", folder, new, "--key", "model/wait"], "model has weight, bias"),
        (["export", folder, new, "--key", "epoch"], "no array"),
        (["export", folder, new, "--rank", 1], "1 rank saved it"),
    ]:
        assert fault in ckpt(*arguments, status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["ckpt", "mine.pt"]
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("suffix", LOADERS)
def test_export_that_runs_out_of_room_leaves_nothing(folder, tmp_path, suffix):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    save(folder, 1, filled(1, 100_000))
    done = moorage("ckpt", "export", folder, tmp_path / f"a.{suffix}", preexec_fn=limit)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "File too large" in done.stderr
    assert os.listdir(tmp_path) == ["ckpt"]
