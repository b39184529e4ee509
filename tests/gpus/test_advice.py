"""The line that `moorage llm advise` prints for a small model, on real Slurm with shards."""

import json

import pytest

from benchmarks.serving_advice_models import text
from tests.cluster import Job
from tests.support import moorage

A100 = {"type": "a100", "memory": "40G", "shards": 40}
ROOMY = {"NodeName=n1": "Gres=gpu:a100:1,shard:a100:40 RealMemory=32000"}


@pytest.mark.thorough
def test_the_printed_line_gets_its_share_and_starts_vllm_within_it(gpu_cluster):
    cluster = gpu_cluster([A100], slurm_conf=ROOMY, gpu_model=[A100])
    folder = cluster.new_folder()
    (folder / "config.json").write_text(json.dumps(text("llama", 8192, 30, 576, 1536, 9, 3, 49152)))
    (folder / "vllm").write_text('#!/bin/sh\necho "$MOORAGE_GPU_MEM vllm $*"\n')
    (folder / "vllm").chmod(0o755)
    advice = json.loads(moorage("llm", "advise", folder, "--gpu", "A100-40GB", "--json").stdout)

    said = cluster.out("sh", "-c", f"PATH=$PWD:$PATH; {advice['sbatch']}", cwd=folder)

    share_bytes = int(advice["share"]["gpu_mem"].removesuffix("G")) << 30
    Job(cluster, said.split()[-1], folder).wait_log(f"{share_bytes} {advice['vllm']}\n")
