import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.serving_advice_models import (
    DEEPSEEK_R1,
    LLAMA_8B,
    LLAMA_70B,
    LLAMA_405B,
    MODELS,
    QWEN_7B,
    QWEN_32B,
    text,
    yarn,
)
from moorage.cli.main import application
from moorage.errors import BadInputError
from moorage.llm.advice.memory import CONTEXT_BYTES
from tests.llm.advice.asking import GIB, judged
from tests.support import ROOT, moorage

SMALL = text("llama", 8192, 30, 576, 1536, 9, 3, 49_152, tie_word_embeddings=True)
HOSTILE = "a b'\"$(touch owned)`touch owned`\\;"
APP = application(["llm"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(config, folder="model"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def run(config, flags="", status=0):
    given = config if isinstance(config, str) else saved(config)
    words = ["llm", "advise", given, "--gpu", "H100-80GB", *flags.split()]
    done = CliRunner().invoke(APP, words, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


def advise(config, flags="", status=0):
    return json.loads(run(config, f"{flags} --json", status))


def shapes(layouts):
    return [(each["dp"], each["tp"], each["pp"]) for each in layouts]


# Each does what its namesake would with a job of two nodes, as the array's element 1.
STAND_INS = {
    "sbatch": 'while [ "$1" != --wrap ]; do shift; done\n'
    "SLURM_ARRAY_TASK_ID=1 SLURM_JOB_NODELIST='n[1-2]' exec sh -c \"$2\"",
    "scontrol": "printf 'n1\\nn2\\n'",
    "srun": 'while [ "$1" != sh ]; do shift; done; SLURM_NODEID=0 "$@"; SLURM_NODEID=1 "$@"',
    "vllm": "printf '%s\\t' \"$@\"; echo",
}


def started(line):
    """The arguments of each vLLM that the line starts."""
    Path("bin").mkdir(exist_ok=True)
    for name, script in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    env = {"PATH": f"{Path('bin').absolute()}:{os.defpath}"}
    done = subprocess.run(["sh", "-c", line], env=env, capture_output=True, text=True, check=True)
    return [each.split("\t")[:-1] for each in done.stdout.splitlines()]


def test_prints_the_ranked_table_the_rejected_and_the_lines():
    done = moorage("llm", "advise", saved(LLAMA_70B), "--gpu", "h100", "--gpus", "4")

    assert (done.returncode, done.stderr) == (0, "")
    assert "70.6 billion parameters, on 4 of H100-80GB" in done.stdout
    assert "modelled" in done.stdout
    assert re.search(r"\n1 +4 +1 +32\.9 GiB +4\d\d,\d{3} ", done.stdout)
    assert re.search(r"\n4 +1 +1 +131\.4 GiB of weights", done.stdout)
    assert "sbatch --nodes=1 --gres=gpu:4 " in done.stdout
    assert f"vllm serve {Path('model').absolute()} --tensor-parallel-size 4 " in done.stdout


def test_json_has_every_layout_once_and_the_fastest_first():
    advice = advise(QWEN_32B, "--gpus 6 --max-model-len 8K --gpu-memory-utilization 0.95")

    everything = shapes(advice["layouts"] + advice["rejected"])
    assert len(set(everything)) == len(everything) == 9
    assert {dp * tp * pp for dp, tp, pp in everything} == {6}
    assert {tp for _, tp, _ in shapes(advice["rejected"])} == {3, 6}
    speeds = [each["output_tokens_per_second"] for each in advice["layouts"]]
    assert speeds == sorted(speeds, reverse=True)
    alone = advise(QWEN_32B, "--gpus 2 --max-model-len 8K --gpu-memory-utilization 0.95")
    tokens = {(each["tp"], each["pp"]): each["kv_cache_tokens"] for each in advice["layouts"]}
    for each in alone["layouts"]:
        assert tokens[each["tp"], each["pp"]] == each["kv_cache_tokens"]


def test_the_manual_lists_every_flag_and_key():
    page = (ROOT / "docs" / "llm-advise.md").read_text()
    advice = advise(SMALL)
    flags = re.findall(r"--[a-z-]+", CliRunner().invoke(APP, ["llm", "advise", "--help"]).stdout)
    names = {*flags, *advice, *advice["layouts"][0], *advice["share"]} - {"--help"}
    assert [name for name in names if f"`{name}" not in page] == []


@pytest.mark.parametrize(("config", "gpus"), [(LLAMA_70B, 2), (LLAMA_70B, 1), (LLAMA_405B, 8)])
def test_when_nothing_fits_the_answer_is_no_and_each_remedy_works(config, gpus):
    advice = advise(config, f"--gpus {gpus}", status=1)

    assert advice["layouts"] == [] and advice["sbatch"] is None and advice["remedies"]
    assert advice["remedies"][-1] in run(config, f"--gpus {gpus}", status=1)
    for flags in advice["remedies"]:
        assert advise(config, f"--gpus {gpus} {flags}")["layouts"]


def test_a_small_model_gets_a_share_that_holds_all_that_vllm_will_take():
    advice = advise(SMALL)

    gib = int(re.search(r"--gpu-mem=(\d+)G", advice["sbatch"])[1])
    assert "--gres" not in advice["sbatch"] and gib < 20
    (words,) = started(advice["sbatch"])
    flags = dict(zip(words[::2], words[1::2], strict=True))
    budget = judged(SMALL).replica.budget
    taken = sum(budget) - budget.cache + int(flags["--kv-cache-memory-bytes"]) + CONTEXT_BYTES
    assert 0.8 * gib < taken / GIB < gib
    assert 0.8 * gib < float(flags["--gpu-memory-utilization"]) * 79.19 + 0.5 < gib
    whole = advice["layouts"][0]["output_tokens_per_second"]
    assert advice["share"]["output_tokens_per_second"] >= 0.9 * whole
    assert "--gpu-mem=" not in advise(LLAMA_8B)["sbatch"]


def test_our_scheduler_is_named_where_the_cache_is_the_bound_and_vllm_can_take_it():
    tight = "--traffic reasoning --max-model-len 16k"
    assert "--scheduler-cls moorage.llm.Scheduler" in advise(QWEN_32B, tight)["vllm"]
    assert "--scheduler-cls" not in advise(QWEN_32B, f"{tight} --vllm-version 0.19.1")["vllm"]
    assert "--scheduler-cls" not in advise(LLAMA_8B)["vllm"]
    piped = advise(LLAMA_405B, "--gpu H200 --gpus 9 --gpus-per-node 9 --max-model-len 8K")
    assert (piped["layouts"][0]["pp"], piped["layouts"][0]["bound"]) == (9, "capacity")
    assert "--scheduler-cls" not in piped["vllm"] and "scheduler" not in " ".join(piped["notes"])


def test_a_length_that_only_some_releases_allow_is_printed_only_if_asked_for_and_is_said():
    stretched = QWEN_7B | {"rope_scaling": yarn(32)}
    usual, longer = run(stretched), run(stretched, "--max-model-len 128K")
    assert "--max-model-len 32768 " in usual and "YaRN" not in usual
    assert "--max-model-len 131072 " in longer and "refuse more than 32,768 tokens" in longer


def test_replicas_of_a_dense_model_are_one_server_a_node_and_those_of_a_mixture_are_apart():
    dense = advise(SMALL, "--gpus 8 --gpus-per-node 4")["sbatch"]
    assert "--array=0-1 --nodes=1 --gres=gpu:4" in dense and "--data-parallel-size 4" in dense
    sparse = advise(MODELS["gpt-oss-20b"], "--gpus 2")
    assert shapes(sparse["layouts"])[0] == (2, 1, 1)
    assert "--array=0-1 --nodes=1 --gres=gpu:1" in sparse["sbatch"]
    assert started(sparse["sbatch"]) == [[*shlex.split(sparse["vllm"])[1:], "--port", "8001"]]


def test_a_replica_of_two_nodes_starts_on_both_and_a_folders_name_stays_text():
    advice = advise(saved(LLAMA_405B, HOSTILE), "--gpus 16 --kv-cache-dtype fp8")

    assert "--nodes=2 --ntasks-per-node=1 --gres=gpu:8" in advice["sbatch"]
    (plain,) = started(advice["vllm"])
    assert plain[:2] == ["serve", os.path.abspath(HOSTILE)] and "--kv-cache-dtype" in plain
    assert started(advice["sbatch"]) == [
        [*plain, "--nnodes", "2", "--node-rank", "0", "--master-addr", "n1"],
        [*plain, "--nnodes", "2", "--node-rank", "1", "--master-addr", "n1", "--headless"],
    ]
    assert not os.path.exists("owned")
    assert advise(saved(SMALL, "\x1b[2J\udcff"))["vllm"].startswith("vllm serve MODEL ")


def test_a_layout_that_is_nearly_as_fast_and_much_quicker_for_each_request_is_pointed_out():
    notes = advise(DEEPSEEK_R1, "--gpu H200 --gpus 8 --traffic reasoning")["notes"]
    assert notes[0].startswith("dp 1, tp 4, pp 2 serves")


def test_a_fit_that_later_releases_would_not_start_is_said():
    flags = "--gpus 2 --max-model-len 20000"
    said = run(LLAMA_70B, flags)
    assert "the first layout would not start" in said
    assert "capacity" in said and "--scheduler-cls" not in said
    assert advise(LLAMA_70B, f"{flags} --gpu-memory-utilization 0.9 --vllm-version 0.32", status=1)


def test_a_trace_sets_the_lengths_and_what_it_loses_is_said():
    Path("trace.csv").write_text("prompt_tokens,output_tokens\n100,50\n300,900\n2000,5\nx,y\n")
    advice = advise(LLAMA_8B, "--traffic trace.csv --max-model-len 1000")

    assert (advice["mean_prompt_tokens"], advice["mean_output_tokens"]) == (200, 375)
    said = " ".join(advice["notes"])
    assert "Skipped 1 row" in said and "33% of the requests are left out" in said


def test_a_lone_config_is_not_served_by_the_name_in_it_which_may_be_its_base_models():
    saved(LLAMA_8B | {"_name_or_path": "org/Base-8B"})
    assert advise("model/config.json")["vllm"].startswith("vllm serve MODEL ")
    Path("model/model.safetensors").touch()
    assert os.path.abspath("model") in advise("model/config.json")["vllm"]


def test_modelopts_own_file_says_that_the_weights_are_quantised():
    whole = advise(LLAMA_8B)["layouts"][0]["weight_bytes"]
    Path("model/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert advise("model")["layouts"][0]["weight_bytes"] < 0.6 * whole


def test_a_name_is_read_from_the_hubs_cache_and_a_missing_one_is_bad_input(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("hub"))
    saved(LLAMA_8B, f"hub/models--org--name/snapshots/{'a' * 40}")
    Path("hub/models--org--name/refs").mkdir()
    Path("hub/models--org--name/refs/main").write_text("a" * 40)

    assert advise("org/name")["vllm"].startswith("vllm serve org/name ")
    with pytest.raises(BadInputError, match="org/other: no such file or folder, and the hub"):
        advise("org/other")


def test_a_name_without_the_extra_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(BadInputError, match=r"moorage\[llm\]"):
        advise("org/name")


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ('{"model_type": ', "", "config.json: it is not JSON"),
        ("[]", "", "not a JSON object"),
        ('{"model_type": "mamba"}', "", "model: mamba cannot be modelled"),
        (json.dumps(SMALL), "--max-model-len 1.5K", "not a count"),
        (json.dumps(SMALL), "--max-model-len 5", "no prompt shorter"),
        (json.dumps(SMALL), "--max-num-seqs 0", "not a count"),
        (json.dumps(SMALL), "--vllm-version new", "not a version"),
        (json.dumps(SMALL), "--traffic chats", "no preset"),
    ],
)
def test_bad_input_is_named(content, flags, cause):
    Path(saved({}), "config.json").write_text(content)
    with pytest.raises(BadInputError, match=cause):
        run("model", flags)
