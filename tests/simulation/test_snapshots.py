import numpy as np

from moorage.simulation.costs import CheckpointCosts
from moorage.simulation.readers import read_trace
from moorage.simulation.snapshots import snapshots

REST = "-1 1 -1 -1 -1 -1 -1 -1 -1"
LOG = f"""; MaxNodes: 10
1 0 0 1000 4 -1 -1 4 2000 {REST}
2 0 300 100 2 -1 -1 2 2000 {REST}
3 500 100 50 1 -1 -1 1 2000 {REST}
"""


def test_snapshot_holds_the_jobs_that_ran_at_its_instant(tmp_path):
    (tmp_path / "log.swf").write_text(LOG)
    trace = read_trace(tmp_path / "log.swf")

    taken = list(snapshots(trace, 50, seed=3))

    assert taken == list(snapshots(trace, 50, seed=3)) != list(snapshots(trace, 50, seed=4))
    assert {snapshot.idle for snapshot in taken} == {4, 6}
    for snapshot in taken:
        at = int(snapshot.at)
        expected = [("1", 4 * at)] + [("2", 2 * (at - 300))] * (300 <= at < 400)
        assert [(each.id, each.kill_loss) for each in snapshot.candidates()] == expected


def test_narrow_job_writes_at_its_nodes_rate_and_a_wide_one_at_the_file_systems():
    costs = CheckpointCosts(least_share=0.5, most_share=0.5)

    assert costs.write_s(np.array([1, 125, 1000]), seed=0).tolist() == [48, 48, 384]
