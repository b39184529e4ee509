"""The sbatch and `vllm serve` lines for a layout."""

import shlex
from typing import NamedTuple

from moorage.llm.advice.engine import Flags
from moorage.llm.advice.ranking import Question, Ranked, Rejected, start
from moorage.llm.advice.share import Share
from moorage.llm.scheduler.support import OLDEST

SCHEDULER = "moorage.llm.Scheduler"
# vLLM keeps a core busy for each worker, engine and API server, and each takes some gigabytes.
_CPUS_A_GPU, _CPUS, _GIB_A_GPU = 3, 1, 16
# Servers of one array may meet on a node.
_PORTS = ("port", 8000), ("master-port", 29501)


class Launch(NamedTuple):
    sbatch: str
    vllm: str
    # Each has its own address.
    servers: int
    # By our scheduler.
    scheduled: bool


def _schedules(flags: Flags, question: Question, ranked: Ranked) -> bool:
    """Whether our scheduler is worth having, and can be had. It is untried in a pipeline."""
    if ranked.bound != "capacity" or ranked.layout.pp > 1 or (flags.version or OLDEST) < OLDEST:
        return False
    # The releases that take it have less room for the cache.
    later = question._replace(engine=question.engine._replace(later=True))
    return not isinstance(start(later, ranked.layout), Rejected)


def launch(
    model: str, flags: Flags, question: Question, ranked: Ranked, share: Share | None = None
) -> Launch:
    dp, tp, pp = ranked.layout
    nodes = ranked.layout.nodes(question.gpus_per_node)
    # With --data-parallel-size, vLLM would spread a mixture's experts over all the replicas.
    most = 1 if question.model.experts_per_token else max(1, question.gpus_per_node // (tp * pp))
    together = max(count for count in range(1, most + 1) if dp % count == 0)
    servers, gpus = dp // together, together * tp * pp // nodes
    scheduled = _schedules(flags, question, ranked)
    options: dict[str, object] = {
        "data-parallel-size": together if together > 1 else None,
        "tensor-parallel-size": tp if tp > 1 else None,
        "pipeline-parallel-size": pp if pp > 1 else None,
        "max-model-len": -1
        if ranked.engine.shortens and not share
        else ranked.engine.max_model_len,
        "gpu-memory-utilization": share.utilization if share else ranked.engine.utilization,
        # Beside other jobs, vLLM cannot measure what is left.
        "kv-cache-memory-bytes": share.cache_bytes if share else None,
        "max-num-seqs": flags.max_num_seqs,
        "max-num-batched-tokens": flags.max_num_batched_tokens,
        "dtype": flags.dtype,
        "kv-cache-dtype": flags.kv_cache_dtype,
        "quantization": flags.quantization,
        "scheduler-cls": SCHEDULER if scheduled else None,
    }
    words = ["vllm", "serve", model]
    for name, value in options.items():
        if value not in (None, "auto"):
            words += [f"--{name}", "auto" if value == -1 else str(value)]
    vllm = shlex.join(words)
    ports = _PORTS[: 2 if nodes > 1 else 1] if servers > 1 else ()
    script = " ".join([vllm, *(f"--{flag} $(({at} + SLURM_ARRAY_TASK_ID))" for flag, at in ports)])
    asks = [f"--array=0-{servers - 1}"] if servers > 1 else []
    asks += [f"--nodes={nodes}", "--ntasks-per-node=1"] if nodes > 1 else ["--nodes=1"]
    asks += [f"--gpu-mem={share.gib}G", "--gpu-role=infer"] if share else [f"--gres=gpu:{gpus}"]
    cpus = _CPUS + _CPUS_A_GPU * gpus
    asks += [f"--cpus-per-task={cpus}", f"--mem={_GIB_A_GPU * gpus}G"]
    script = _on_nodes(script, nodes, cpus) if nodes > 1 else script
    return Launch(shlex.join(["sbatch", *asks, "--wrap", script]), vllm, servers, scheduled)


def _on_nodes(serve: str, nodes: int, cpus: int) -> str:
    """The first node answers requests, and the others only work."""
    on_each = (
        f"exec {serve} --nnodes {nodes} --node-rank $SLURM_NODEID --master-addr $FIRST_NODE "
        "$([ $SLURM_NODEID = 0 ] || echo --headless)"
    )
    quoted = "".join(f"\\{each}" if each in '\\"$`' else each for each in on_each)
    return (
        'export FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
        f'srun --export=ALL --cpus-per-task={cpus} --kill-on-bad-exit sh -c "{quoted}"'
    )
