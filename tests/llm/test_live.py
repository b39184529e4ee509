"""A real vLLM serves a real model on the CPU, from the sbatch example."""

import ipaddress
import json
import os
import re

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import Job
from tests.support import ROOT, require, wait_for

pytestmark = [pytest.mark.thorough, pytest.mark.one_release, pytest.mark.xdist_group("vllm-cpu")]

VLLM = ROOT / "build" / "vllm-cpu" / "bin"
# In bfloat16 a token can depend on the batch that it is computed in, under any scheduler.
FLAGS = "--dtype=float32", "--enforce-eager", "--block-size=32", "--max-model-len=256"
# 22 blocks, where the prompts and their answers would fill about 80.
CACHE = f"--kv-cache-memory-bytes={22 * 32 * 46_080}"
COUNTERS = {
    "requests": "vllm:request_success_total",
    "prompt_tokens": "vllm:prompt_tokens_total",
    "cached_tokens": "vllm:prompt_tokens_cached_total",
    "generated_tokens": "vllm:generation_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
}


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    require((VLLM / "vllm").exists(), "a vLLM for the CPU: make vllm-cpu")
    wanted = ["*.json", "model.safetensors", "merges.txt"]
    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    except OSError as error:
        require(False, f"SmolLM2 from a model hub: {error}")


@pytest.fixture
def serve(model, start_cluster):
    cluster = start_cluster(1)
    (cluster.work / "examples").symlink_to(ROOT / "examples")

    def submit(*flags, **variables):
        variables |= {"PATH": f"{VLLM}:{cluster.env['PATH']}", "HF_HUB_OFFLINE": "1"}
        # vLLM would else bind every test's server to the same core.
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        argv = "sbatch", "--parsable", "--exclusive", "examples/llm/serve.sh", model
        job_id = cluster.out(*argv, *FLAGS, CACHE, *flags, env=variables)
        return Job(cluster, job_id, cluster.work)

    return submit


def out(job):
    return job.folder / f"llm-{job.id}"


def processes(job):
    listed = job.cluster.out("scontrol", "listpids", job.id, env={"SLURMD_NODENAME": "n1"})
    pids = map(int, re.findall(r"^(\d+)", listed, re.M))
    # Less slurmstepd.
    return [p for p in map(psutil.Process, pids) if p.cwd() == os.path.realpath(job.folder)]


def end_of(job):
    wait_for(lambda: job.state not in ("PENDING", "RUNNING", "COMPLETING"), "the job's end", 400)
    return job.state


def counters(job):
    families = text_string_to_metric_families((out(job) / "metrics.txt").read_text())
    samples = [sample for family in families for sample in family.samples]
    assert set(COUNTERS.values()) <= {sample.name for sample in samples}
    return {key: sum(s.value for s in samples if s.name == name) for key, name in COUNTERS.items()}


def answers(job):
    return list(map(json.loads, (out(job) / "answers.jsonl").read_text().splitlines()))


def profile(job):
    return job.cluster.json("llm", "profile", out(job) / "record.jsonl.gz", "--report=/dev/null")


@pytest.mark.lasts(150)
@pytest.mark.timeout(900)
def test_answers_are_stocks_and_the_profiles_totals_are_vllms_counters(serve):
    stock = serve(MAX_TOKENS="96", SCHEDULER="")
    # With vLLM's default, it kills its engine as soon as the last answer is in.
    ours = serve("--shutdown-timeout=0", MAX_TOKENS="96")
    ours.wait_log("sending", timeout_s=500)
    sockets = [each for process in processes(ours) for each in process.net_connections()]
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening)
    assert (end_of(stock), end_of(ours)) == ("COMPLETED", "COMPLETED")

    assert "moorage: predictive" not in (out(stock) / "server.log").read_text()
    assert "moorage: the scheduler failed" not in (out(ours) / "server.log").read_text()
    assert answers(ours) == answers(stock)
    assert {answer["finish_reason"] for answer in answers(ours)} == {"stop", "length"}
    counted, found = counters(ours), profile(ours)
    assert {key: found["totals"][key] for key in COUNTERS} == counted
    assert counted["generated_tokens"] == sum(len(each["token_ids"]) for each in answers(ours))
    assert all(counted.values()) and counters(stock)["preemptions"] > 0
    assert found["verdict"]["held_shares"]["prediction"] > 0
    assert "capacity-bound" in ours.log
    assert (out(ours) / "profile.html").stat().st_size


@pytest.mark.timeout(600)
def test_a_script_that_is_told_to_end_stops_its_server_and_leaves_a_record(serve):
    job = serve(MAX_TOKENS="200").wait_log("sending", timeout_s=300)
    wait_for(lambda: profile(job)["totals"]["generated_tokens"], "the first tokens")
    started = processes(job)
    job.cluster.out("scancel", "--batch", "--signal=TERM", job.id)

    assert (end_of(job), job.exit_status) == ("FAILED", 143)
    assert "Application shutdown complete" in (out(job) / "server.log").read_text()
    wait_for(lambda: not any(process.is_running() for process in started), "vLLM to be gone")
    assert profile(job)["notes"] == []


@pytest.mark.timeout(600)
def test_a_server_that_does_not_start_fails_the_job_with_the_cause(serve):
    job = serve(MOORAGE_LLM_ADMISSION="sometimes")
    assert end_of(job) == "FAILED"
    assert "the server ended before it was ready" in job.log
    assert "MOORAGE_LLM_ADMISSION=sometimes: write enforce, observe or off" in job.log
