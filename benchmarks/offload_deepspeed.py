"""The rival: DeepSpeed's ZeRO-3, with the optimizer on NVMe, as one rank on the CPU."""

import os
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from offload_model import ADAMW, Training

EVERYTHING = 10**12


class WithDeepSpeed(Training):
    def attach(self, folder: Path, *, sub_group_size: int, aio: dict[str, Any], pins: str) -> None:
        os.environ["DS_PIN_MEMORY_BACKEND"] = pins
        _be_the_only_rank(folder)
        optimizer = DeepSpeedCPUAdam(self.model.parameters(), **ADAMW, adamw_mode=True)
        self.model, *_ = deepspeed.initialize(
            model=self.model, optimizer=optimizer, config=_config(folder, sub_group_size, aio)
        )

    def backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)

    def update(self) -> None:
        self.model.step()


def _config(folder: Path, sub_group_size: int, aio: dict[str, Any]) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "communication_data_type": "bf16",
        # It clips by default, which ours is not asked to do.
        "gradient_clipping": 0,
        "aio": {"queue_depth": 32, "intra_op_parallelism": 1, "overlap_events": False} | aio,
        "zero_optimization": {
            "stage": 3,
            # The weights stay whole, as ours do, so no step gathers or frees them.
            "stage3_param_persistence_threshold": EVERYTHING,
            "stage3_max_live_parameters": EVERYTHING,
            "stage3_max_reuse_distance": EVERYTHING,
            "offload_optimizer": {
                "device": "nvme",
                "nvme_path": str(folder),
                "pipeline_read": True,
                "pipeline_write": True,
                # Three subgroups are under way at once, each in four buffers.
                "buffer_count": 12,
            },
            "sub_group_size": sub_group_size,
            "reduce_bucket_size": 4_000_000,
        },
    }


def _be_the_only_rank(folder: Path) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    # Only inference over several ranks uses this op, which leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    store = (folder / "rendezvous").as_uri()
    deepspeed.init_distributed(
        "gloo", auto_mpi_discovery=False, init_method=store, rank=0, world_size=1
    )
