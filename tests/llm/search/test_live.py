"""SmolLM2-135M, behind a real vLLM and in this process, with the real embedder."""

import os
import signal
import socket
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moorage.llm.search.server import KEY_VARIABLE
from moorage.llm.search.similarity import Embedder
from tests.llm.search.server import stored
from tests.support import ROOT, require, wait_for

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("vllm-cpu"), pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = ROOT / "build" / "vllm-cpu" / "bin" / "vllm"
FLAGS = ROOT / "examples" / "search" / "problems.jsonl", f"--model={MODEL}", "--step-tokens=10"
FLAGS += "--solution-tokens=40", "--budget=120", "--limit=2", "--prompt=short.txt"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def generated_tokens(url):
    try:
        text = OPENER.open(f"{url}/metrics", timeout=60).read().decode()
    except OSError:
        return None
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(each.value for each in samples if each.name == "vllm:generation_tokens_total")


@pytest.fixture
def url():
    from huggingface_hub import snapshot_download

    require(VLLM.exists(), "a vLLM for the CPU: make vllm-cpu")
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [VLLM, "serve", folder, f"--served-model-name={MODEL}", "--host=127.0.0.1"]
    argv += [f"--port={port}", "--dtype=float32", "--enforce-eager", "--max-model-len=512"]
    argv += [f"--kv-cache-memory-bytes={1 << 29}"]
    variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    variables |= {"OMP_NUM_THREADS": "1", "VLLM_API_KEY": "for-this-test"}
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(argv, env=os.environ | variables, start_new_session=True) as server:

        def is_up():
            assert server.poll() is None
            return generated_tokens(address) is not None

        try:
            wait_for(is_up, "vLLM", 500)
            yield address
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def prompts(tmp_path):
    (tmp_path / "short.txt").write_text("{question} Answer in one short sentence.")
    (tmp_path / "long.txt").write_text("{question}" + " Take care." * 300)


def test_tokens_that_are_charged_are_those_that_vllm_counts(url, command, monkeypatch, tmp_path):
    flags = *FLAGS, f"--server={url}/v1"
    assert f"set {KEY_VARIABLE}" in command(*flags).err
    monkeypatch.setenv(KEY_VARIABLE, "for-this-test")
    too_long = command(*flags, "--prompt=long.txt")
    assert too_long.status == 1 and "status 400" in too_long.err

    assert command(*flags, "--strategy=all").status == 0
    results = stored(tmp_path / "out")
    assert len(results) == 8 and all(each["tokens"] <= 120 for each in results)
    assert any(each["correct"] for each in results)
    charged = sum(each["tokens"] for each in results)
    wait_for(lambda: generated_tokens(url) == charged, "vLLM's counter to agree")


def test_local_model_solves_a_problem(command, tmp_path):
    assert command(*FLAGS).status == 0
    assert any(each["correct"] for each in stored(tmp_path / "out"))


def test_minilm_merges_a_rewording_and_not_another_idea():
    step, reworded, other = Embedder("sentence-transformers/all-MiniLM-L6-v2", "cpu")(
        ["Add 7 and 5 to get 12 books.", "Adding 5 to 7 gives 12 books.", "Factor the quadratic."]
    )

    assert step @ reworded >= 0.75 > step @ other
