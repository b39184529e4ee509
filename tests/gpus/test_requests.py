"""--gpu-mem at submit, on real Slurm."""

import re

from moorage.slurm.request import parse_request
from tests.daemons.admin import switch
from tests.slurm_plugins.test_job_submit import refusal
from tests.support import wait_for

A100 = {"type": "a100", "memory": "40G", "shards": 8}
T4 = {"type": "t4", "memory": "16G", "shards": 8}
PARTITIONS = {
    "PartitionName=main": "Nodes=ALL",
    "PartitionName=small": "Nodes=n2",
    "PartitionName=whole": "Nodes=ALL Default=YES",
    "NodeName=n2": "Gres=gpu:t4:2,shard:t4:16 Features=old",
}


def asked(cluster, *flags):
    job = cluster.sbatch("true", "--hold", *flags)
    share = parse_request(job.field("admin_comment")).share
    return re.sub("gres[:/]", "", job.field("tres-per-node")), share.size_bytes / (1 << 30)


def may_change(job, change):
    """With or without Moorage, 24.11 fails some changes of partition with EAGAIN."""

    def settled():
        done = job.cluster.run("scontrol", "update", f"JobId={job.id}", change)
        return "temporarily unavailable" not in done.stderr and done

    return wait_for(settled, "Slurm's answer").returncode == 0


def test_share_becomes_the_shards_of_a_model_that_holds_it_or_is_refused(gpu_cluster):
    models = [A100 | {"partitions": ["main"]}, T4]
    sharing = {"partitions": ["main", "small"]}
    cluster = gpu_cluster([A100], [T4, T4], slurm_conf=PARTITIONS, gpu_model=models, gpus=sharing)
    assert asked(cluster, "--gpu-mem=2G") == ("shard:1", 2)
    assert asked(cluster, "--gpu-mem=1.5gb", "--gpu-role=Infer") == ("shard:1", 2)
    assert asked(cluster, "--gpu-mem=4G") == ("shard:t4:2", 4)
    assert asked(cluster, "--gpu-mem=5G") == ("shard:a100:1", 5)
    assert asked(cluster, "--gpu-mem=30G") == ("shard:a100:6", 30)
    assert asked(cluster, "--gpu-mem=4G", "--gres=shard:a100") == ("shard:a100:1", 5)
    assert asked(cluster, "--gpu-mem=5G", "--partition=small") == ("shard:3", 6)
    assert asked(cluster, "--gpu-mem=5G", "--constraint=old") == ("shard:3", 6)

    for flags, reason in [
        ("--gpu-mem=41G", "no GPU here holds that; the largest share is 40G, on a100"),
        ("--gpu-mem=17G -psmall", "the largest share is 16G, on t4"),
        ("--gpu-mem=8", "not a size; write 512M or 8G"),
        ("--gpu-mem=0G", "not a size"),
        ("--gpu-mem=1G --gpu-role=serve", "not a role; write train or infer"),
        ("--gpu-role=infer", "say how much of a GPU the job needs"),
        ("--gpu-mem=1G --gpus=1", "drop --gpus and --gres=gpu"),
        ("--gpu-mem=1G --gres=shard:4", "to choose a model, write --gres=shard:a100"),
        ("--gpu-mem=1G --gres=shard:h100", "its models are: a100, t4"),
        ("--gpu-mem=1G -pwhole", "not shared in all of partition whole; write main or small"),
        ("--gpu-mem=1G --exclusive", "drop one of the two"),
        ("--gpu-mem=1G : --gpu-mem=2G", "a heterogeneous job cannot have a share"),
        ("--gres=gpu:1 -pmain", "its GPUs are only for jobs with --gpu-mem"),
        ("--gres=shard:1 -pwhole,small", "its GPUs are only for jobs with --gpu-mem"),
        ("--reservation=moorage_gpu_1", "that reservation is for one other job"),
    ]:
        assert reason in refusal(cluster, *flags.split())

    share = cluster.sbatch("true", "--hold", "--gpu-mem=5G", "-psmall")
    whole = cluster.sbatch("true", "--hold", "--gres=gpu:1")
    for job, change, is_allowed in [
        (share, "TresPerNode=gres:shard:1", False),
        (share, "Partition=whole", False),
        (share, "Partition=main", True),
        (whole, "Partition=main", False),
        (whole, "Comment=mine", True),
    ]:
        assert may_change(job, change) == is_allowed, change

    said = "echo on $SLURMD_NODENAME $SLURM_SHARDS_ON_NODE $MOORAGE_GPU_MEM"
    script = f"srun bash -c '{said}'; srun --gpu-mem=9G true; sbatch -H -o /dev/null --wrap=true"
    job = cluster.sbatch(script, "--gpu-mem=30G").wait("COMPLETED")
    assert f"on n1 6 {30 << 30}\n" in job.log and "are for a whole job" in job.log
    inner = re.search(r"Submitted batch job (\d+)", job.log)[1]
    assert "shard" not in cluster.out("scontrol", "show", "job", inner)
    assert f"on n2 2 {4 << 30}" in cluster.out("srun", "--gpu-mem=4G", "bash", "-c", said)

    switch(cluster, enabled=False)
    assert "GPUs are not shared at this site" in refusal(cluster, "--gpu-mem=1G")
    cluster.sbatch("true", "--hold", "--gres=gpu:1", "-pmain")
