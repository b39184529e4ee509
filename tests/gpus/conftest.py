import pytest

from tests.gpus import stand_in


@pytest.fixture(scope="session")
def built_stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    stand_in.build(folder)
    return folder


@pytest.fixture
def gpu_cluster(start_cluster, public_folder, built_stand_in, monkeypatch):
    def start(*nodes, total_mib=None, slurm_conf=None, python=None, **site):
        nodes = nodes or [[stand_in.MODEL]]
        gpus = stand_in.Gpus(public_folder / "gpus", built_stand_in, nodes, total_mib)
        for name, value in gpus.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PATH", str(gpus.folder), prepend=":")
        cluster = start_cluster(len(nodes), python=python, **gpus.options(site, slurm_conf))
        cluster.gpus = gpus
        return cluster

    return start
