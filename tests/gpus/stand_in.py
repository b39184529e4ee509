"""A real Slurm whose GPUs are device files that it never opens, and a stand-in NVML for them."""

import shutil
import subprocess
from pathlib import Path

from tests.support import wait_for

PROGRAMS = Path(__file__).parent / "programs"
MIB = 1 << 20
_DEVICES = ("/dev/full", "/dev/null", "/dev/zero")
MODEL = {"type": "a100", "memory": "8G", "shards": 8}


def build(folder):
    library = ["-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", PROGRAMS / "nvml.c"]
    subprocess.run(["cc", *library], check=True)
    subprocess.run(["cc", "-static", "-o", folder / "occupy", PROGRAMS / "occupy.c"], check=True)


class Gpus:
    """`nodes` has each node's GPUs, as tables for `[[gpu_model]]`."""

    def __init__(self, folder, built, nodes, total_mib=None):
        self.folder, self._nodes = folder, {f"n{at}": each for at, each in enumerate(nodes, 1)}
        shutil.copytree(built, folder)
        shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
        for node, models in self._nodes.items():
            for index, model in enumerate(models):
                (folder / node / str(index)).mkdir(parents=True)
                mib = total_mib or int(model["memory"][:-1]) << 10 * model["memory"].endswith("G")
                (folder / node / str(index) / "total").write_text(str(mib * MIB))
        subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
        self.environment = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPUS": str(folder)}

    def options(self, site=None, slurm_conf=None):
        """For `Sandbox.up`."""
        conf = {"GresTypes": "gpu,shard", "PartitionName=main": "Nodes=ALL Default=YES"}
        lines, models = [], {}
        for node, each in self._nodes.items():
            models |= {model["type"]: model for model in each}
            gres = [
                f"gpu:{name}:{count},shard:{name}:{count * model['shards']}"
                for name, model in models.items()
                if (count := each.count(model))
            ]
            conf[f"NodeName={node}"] = f"Gres={','.join(gres)}"
            for model, device in zip(each, _DEVICES, strict=False):
                line = f"NodeName={node} Type={model['type']} File={device}"
                lines += [f"{line} Name=gpu\n", f"{line} Name=shard Count={model['shards']}\n"]
        site = {"gpu_model": list(models.values()), **(site or {})}
        site["gpus"] = {"mode": "enforce", "partitions": ["main"], **site.get("gpus", {})}
        etc = {"gres.conf": "".join(lines)}
        return {"site": site, "slurm_conf": conf | (slurm_conf or {}), "etc": etc}

    def resize(self, name, mib):
        """What `occupy NAME` holds."""
        (path,) = self.folder.glob(f"*/*/{name}.process")
        with path.open("r+") as file:
            file.write(f"{mib * MIB:020}")


def tenant(cluster, job):
    """Its entry in `moorage status`, with its GPU's."""
    found = ((t, gpu) for gpu in cluster.sandbox.status().gpus for t in gpu.tenants)
    return next((each for each in found if each[0].id == job.id), (None, None))


def wait_tenant(cluster, job, condition, what):
    def holds():
        found = tenant(cluster, job)
        return found if found[0] and condition(*found) else None

    return wait_for(holds, f"job {job.id} {what}")


def stepper(cluster, *flags, words="", size="4G"):
    script = f"exec python $STAND_IN_GPUS/stepper.py {words}"
    return cluster.sbatch(script, f"--gpu-mem={size}", *flags)
