"""The LiDAR and search examples, each in its own real image."""

import json
import shutil
from importlib import metadata

import pytest

from tests.cluster import Job
from tests.images.shelf import MARKS, run
from tests.lidar.scenes import assert_holds, pass_by
from tests.support import ROOT

pytestmark = [*MARKS, pytest.mark.thorough]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_array(cluster, image, script, *words, env=None):
    shutil.copytree(ROOT / "examples", cluster.work / "examples")
    sbatch = "sbatch", "--parsable", "--array=0-1", f"--sif={image}"
    array = cluster.out(*sbatch, f"examples/{script}", *words, env=env)
    for index in range(2):
        Job(cluster, f"{array}_{index}", cluster.work).wait("COMPLETED", 600)


def in_image(image, folder, *words):
    return json.loads(run("apptainer", "--silent", "run", "--no-privs", image, *words, cwd=folder))


def test_drive_that_is_added_in_the_lidar_image_is_read_outside(shelf, start_cluster, tmp_path):
    image, cluster = shelf.image("lidar"), start_cluster(2)
    folder = pass_by(cluster.work / "a", 6)

    run_array(cluster, image, "lidar/add.sh", "archive", "a")

    assert_holds(cluster.work / "archive", folder, tmp_path / "back")
    (drive,) = in_image(image, cluster.work, "verify", "archive", "--json")["drives"]
    assert (drive["status"], drive["scans"]) == ("whole", 6)


def test_search_image_runs_a_real_model_and_grades_it(shelf, start_cluster):
    from huggingface_hub import snapshot_download

    image, cluster = shelf.image("search"), start_cluster(2)
    weights = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(weights, cluster.work / "model")
    words = "examples/search/problems.jsonl", "--model=./model", "--limit=2"
    env = {"RESULTS": "out", "STRATEGIES": "adaptive", "BUDGETS": "200", "OMP_NUM_THREADS": "1"}

    run_array(cluster, image, "search/search.sh", *words, "--solution-tokens=100", env=env)

    (cell,) = in_image(image, cluster.work, "--out=out", "--json")["cells"]
    assert cell["graded"] == 2 and 0 < cell["mean_tokens"] <= 200
    assert metadata.version("torch").startswith(shelf.report("search")["contents"]["torch"])
