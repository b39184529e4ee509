"""--mem-tier at submit, and on this machine's nodes, which are told that they have one tier."""

from tests.cluster import IN_ORDER
from tests.daemons.admin import audit
from tests.slurm_plugins.test_job_submit import refusal

ONE_TIER = {"tiers": {"mode": "enforce"}, "tier_layout": [{"nodes": ["0"]}]}


def with_features(start_cluster, scheduler=None, **steering):
    features = {"NodeName=n1": "Features=old,small", "NodeName=n2": "Features=old,cxl"}
    site = ONE_TIER | {"tier_steering": {"capacity": "cxl", **steering}}
    return start_cluster(site=site, slurm_conf=features | (scheduler or {}))


def node_of(cluster, *flags):
    return cluster.sbatch("echo $SLURMD_NODENAME", *flags).wait("COMPLETED").log.strip()


def test_one_tier_node_accepts_the_flag_and_does_nothing_and_bad_values_are_refused(start_cluster):
    cluster = start_cluster(1, site=ONE_TIER)
    policy = "head -n1 /proc/self/numa_maps | cut -d' ' -f2"
    flags = ("--mem-tier=Capacity", "--mem-input=job.sh")
    job = cluster.sbatch(f"{policy}; srun {policy}", *flags).wait("COMPLETED")
    assert job.log == cluster.sbatch(f"{policy}; srun {policy}").wait("COMPLETED").log
    assert not cluster.flushers("n1")
    assert {line["action"] for line in audit(cluster, "node.n1")} == {"start"}

    for flags, reason in [
        (["--mem-tier=fast"], "--mem-tier=fast: not a class; write latency, bandwidth, capacity"),
        (["--mem-tier="], "not a class"),
        (["--mem-input=data"], "say how the job uses memory, with --mem-tier"),
        (["--mem-tier=short", "--mem-input=a,,b"], "with commas between"),
        (["--mem-tier=short", "--mem-input=a" + ",a" * 16], "name at most 16"),
    ]:
        assert reason in refusal(cluster, *flags)
    step = cluster.sbatch("srun --mem-tier=fast true").wait("FAILED")
    assert "not a class" in step.log


def test_job_prefers_the_nodes_that_suit_its_class_and_takes_others_if_they_are_busy(start_cluster):
    cluster = with_features(start_cluster)
    assert node_of(cluster, "--mem-tier=latency") == "n1"
    assert node_of(cluster, "--mem-tier=capacity") == "n2"
    cluster.sleeper("--nodelist=n2", "--exclusive")
    assert node_of(cluster, "--mem-tier=capacity") == "n1"


def test_preference_keeps_no_job_from_the_nodes_that_it_needs(start_cluster):
    # Backfill would start a job before the main scheduler holds it for its preference.
    cluster = with_features(start_cluster, IN_ORDER)
    for own in ("--constraint=small", "--nodelist=n1", "--exclude=n2", "--prefer="):
        assert node_of(cluster, "--mem-tier=capacity", own) == "n1"
    assert node_of(cluster, "--mem-tier=capacity", "--prefer=", "--constraint=cxl") == "n2"
    for size in ("--nodes=2", "--ntasks=2 --ntasks-per-node=1"):
        too_large = cluster.run("sbatch", "--mem-tier=capacity", *size.split(), "--wrap=true")
        assert too_large.returncode and "add --prefer=''" in too_large.stderr
    assert node_of(cluster, "--mem-tier=capacity", "--nodes=2", "--prefer=") == "n1"
    for change, node in [("Features=small", "n1"), ("Features=", "n2"), ("Comment=other", "n2")]:
        changed = cluster.sbatch("echo $SLURMD_NODENAME", "--hold", "--mem-tier=capacity")
        cluster.out("scontrol", "update", f"JobId={changed.id}", change)
        cluster.out("scontrol", "release", changed.id)
        assert changed.wait("COMPLETED").log.strip() == node, change
    # Where an urgent job starts is a race between Slurm and the planner, so look at what it asks.
    for flags, prefers in [([], True), (["--urgent=1m", "--time=1"], False)]:
        job = cluster.sbatch("true", "--hold", "--mem-tier=capacity", *flags)
        assert ("Prefer=cxl" in cluster.out("scontrol", "show", "job", job.id)) == prefers
    held = cluster.sbatch("true", "--hold", "--mem-tier=capacity")
    cluster.out("scontrol", "update", f"JobId={held.id}", "NumNodes=2", "Prefer=")
    cluster.out("scontrol", "release", held.id)
    held.wait("COMPLETED")


def test_site_may_require_those_nodes_and_users_own_choices_stand(start_cluster):
    cluster = with_features(start_cluster, require=True)

    def constraint(*flags, then=None):
        job = cluster.sbatch("true", "--hold", "--mem-tier=capacity", *flags)
        if then:
            cluster.out("scontrol", "update", f"JobId={job.id}", f"Features={then}")
        return cluster.out("squeue", "-h", "-j", job.id, "-o", "%f")

    assert constraint() == "cxl"
    assert constraint(then="old") == "old&cxl"
    assert constraint("--constraint=old") == "old&cxl"
    assert constraint("--constraint=old|cxl") == "(old|cxl)&cxl"
    assert constraint("--constraint=[old|cxl]") == "[old|cxl]"
    assert node_of(cluster, "--mem-tier=capacity", "--constraint=old|cxl") == "n2"
    assert node_of(cluster, "--mem-tier=capacity", "--prefer=") == "n2"
