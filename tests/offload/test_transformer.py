"""distilgpt2, with state nearly five times the cache: on every split, and through sbatch."""

import contextlib
import copy
import re

import psutil
import pytest
import torch

from moorage.offload import OffloadedAdamW
from tests.cluster import Job
from tests.offload.emulated import Emulated, attached
from tests.offload.training import InMemory, assert_same
from tests.support import ROOT, require, wait_for

# One after the other, so that the model is fetched once.
pytestmark = pytest.mark.xdist_group("distilgpt2")

ON_NODE = {"SLURMD_NODENAME": "n1"}
SHARES = [0, 0.25, 0.5, 1, None]


@pytest.fixture(scope="module")
def distilgpt2():
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    try:
        return snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except OSError as error:
        require(False, f"distilgpt2 from a model hub: {error}")


@pytest.mark.parametrize(
    ("dtype", "shares"),
    [
        pytest.param(torch.bfloat16, SHARES, id="a split a step", marks=pytest.mark.lasts(40)),
        *(
            pytest.param(dtype, [share] * 3, id=f"{dtype}-{share}", marks=pytest.mark.thorough)
            for dtype in (torch.bfloat16, torch.float32)
            for share in SHARES
        ),
    ],
)
def test_every_split_gives_the_weights_of_in_memory_adamw(distilgpt2, paths, dtype, shares):
    from transformers import AutoModelForCausalLM

    on_gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(distilgpt2, dtype=dtype).train()
    params = list(model.to("cuda" if on_gpu else "cpu").parameters())
    theirs = [p.cpu() for p in copy.deepcopy([p.detach() for p in params])]
    cache_bytes = 2 * sum(p.numel() for p in params)
    optimizer = OffloadedAdamW(params, lr=1e-4, paths=paths, host_cache=cache_bytes)
    reference, losses = InMemory(theirs, lr=1e-4), []
    tokens = torch.arange(1000, 1008, device=params[0].device)[None]
    with contextlib.nullcontext() if on_gpu else attached(Emulated()):
        interleaver = optimizer._tenancy.store._interleaver_at(params[0].device)
        for interleaver.share in shares:
            model.zero_grad()
            losses.append(model(tokens, labels=tokens).loss)
            losses[-1].backward()
            for ours, other in zip(params, theirs, strict=True):
                other.grad = ours.grad.cpu()
            optimizer.step(), reference.step()
            assert_same(params, theirs)
            if interleaver.share is not None:
                assert interleaver.on_device == round(interleaver.share * interleaver.subgroups)
    assert losses[-1] < losses[0]
    assert sum(optimizer.placement.values()) >= 4 * cache_bytes
    optimizer.close()


@pytest.mark.one_release
@pytest.mark.lasts(100)
@pytest.mark.thorough
def test_the_example_is_preempted_and_still_ends_bit_equal(distilgpt2, start_cluster, paths):
    for path in paths:
        path.mkdir()
    cluster = start_cluster(1, site={"offload": {"paths": [str(path) for path in paths]}})
    (cluster.work / "examples").symlink_to(ROOT / "examples")
    argv = ["sbatch", "--parsable", "--exclusive", "examples/offload/finetune.sh", "--check"]
    argv += [f"--model={distilgpt2}", "--steps=4", "--tokens=8"]
    job = Job(cluster, cluster.out(*argv, env={"OMP_NUM_THREADS": "1"}), cluster.work)

    # Held from its first step until the notice has come, or it might end first.
    job.wait_log("step 0:", timeout_s=200)
    pids = re.findall(r"^(\d+)", cluster.out("scontrol", "listpids", job.id, env=ON_NODE), re.M)
    (python,) = (p for p in map(psutil.Process, map(int, pids)) if p.name() == "python")
    python.suspend()
    try:
        job.wait_askable()
        urgent = cluster.urgent("--exclusive", within="5m")
        wait_for(lambda: list(cluster.sandbox.folder.rglob("notice.json")), "the notice")
    finally:
        python.resume()
    urgent.wait("COMPLETED", 200)
    wait_for(lambda: job.state in ("COMPLETED", "FAILED"), "the job to end", timeout_s=250)

    assert (job.state, job.restarts) == ("COMPLETED", 1)
    assert re.search(r"starting at step [123]\n", job.log)
    assert re.findall(r"^step (\d):", job.log, re.M) == list("0123")
    assert "bit-equal to in-memory AdamW: yes" in job.log
    sizes = {place: int(size) for size, place in re.findall(r"(\d+) MiB of state in (.*)", job.log)}
    assert sizes.keys() == {"host_cache", *map(str, paths)}
    assert sum(sizes.values()) >= 4 * sizes["host_cache"]
