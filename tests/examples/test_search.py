import json
from collections import Counter

import pytest

from tests.cluster import Job
from tests.llm.search.server import FLAGS, Adder, stored, write_problems
from tests.support import ROOT, wait_for

pytestmark = pytest.mark.one_release


def test_preempted_array_resumes_and_generates_no_token_twice(start_cluster):
    cluster = start_cluster(2)
    (cluster.work / "examples").symlink_to(ROOT / "examples")
    problems, out = write_problems(cluster.work / "sums.jsonl", 8), cluster.work / "out"
    with Adder() as adder:
        adder.hold(3, 4)
        argv = "sbatch", "--parsable", "--exclusive", "--array=1-2", "examples/search/search.sh"
        flags = problems, f"--server={adder.url}", *FLAGS, "--batch=1"
        variables = {"RESULTS": "out", "STRATEGIES": "adaptive", "BUDGETS": "48"}
        array = cluster.out(*argv, *flags, env=variables)
        elements = [Job(cluster, f"{array}_{index}", cluster.work) for index in (1, 2)]
        wait_for(lambda: adder.held == {3, 4}, "both elements to be inside a search", 200)
        wait_for(lambda: len(cluster.sandbox.status().checkpointing) == 2, "both to be reported")

        urgent = cluster.urgent(
            "--nodes=2", "--exclusive", within="3m", script="cat ../out/*.jsonl"
        )
        for element in elements:
            element.wait_log("told to stop")
        adder.release.set()
        urgent.wait("COMPLETED", 200)
        for element in elements:
            element.wait("COMPLETED", 200)

    assert urgent.log.count('"problem":') == 4
    for element in elements:
        assert element.restarts == 1 and "lost no work" in element.log
        assert "2 of 4 searches are done already" in element.log
    results = stored(out)
    assert sorted(each["problem"] for each in results) == list(range(1, 9))
    assert adder.generated == Counter({each["problem"]: each["tokens"] for each in results})
    (cell,) = json.loads(cluster.out("moorage", "llm", "search", "--out=out", "--json"))["cells"]
    assert cell["problems"] == 8
