"""One small training, laid out over any number of torch ranks in each of the usual ways."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import moorage
from tests.checkpoint.jobs import checkpoints

LAYOUTS = ("ddp", "fsdp", "hybrid", "tensor", "fsdp+tensor")
STEPS_A_LEG = 2


class Net(nn.Module):
    """Of 7, 301 and 1 rows: shards are uneven, and some are empty. `words` and `head` are tied."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 301), nn.Linear(301, 7, bias=False)
        self.head.weight = self.words.weight
        self.up, self.down, self.score = nn.Linear(301, 600), nn.Linear(600, 301), nn.Linear(7, 1)
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, tokens):
        self.seen += tokens.sum()  # Differs between ranks, as batch-norm statistics do.
        return self.score(self.head(self.down(self.up(self.words(tokens)).tanh())))


class Training:
    def __init__(self, layout, seed):
        torch.manual_seed(seed)
        self.model = self.forward = Net().double()
        # Which of the equal parts of a batch is this rank's.
        self.part, self.parts = 0, 1
        if layout:
            self._lay_out(layout, dist.get_rank(), dist.get_world_size())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 3)
        self.state = {"model": self.model, "optimizer": self.optimizer, "schedule": schedule}
        self.state["rng"] = torch.Generator().manual_seed(self.part)

    def _lay_out(self, layout, rank, ranks):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        self.part, self.parts = rank, ranks
        if layout == "ddp":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
            # DDP reorders its buckets after one pass, which changes how its sums round.
            self.forward(torch.arange(7)).sum().backward()
            return
        inner = {"fsdp": 1, "tensor": ranks}.get(layout, 2 if ranks == 4 else ranks)
        mesh = init_device_mesh("cpu", (ranks // inner, inner), mesh_dim_names=("outer", "inner"))
        if "tensor" in layout:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.model, mesh["inner"], plan)
            self.part, self.parts = rank // inner, ranks // inner
        if layout != "tensor":
            for module in (self.model.up, self.model):
                fully_shard(module, mesh=mesh if layout == "hybrid" else mesh["outer"])

    def train(self, first):
        for step in range(first, first + STEPS_A_LEG):
            batch = torch.randint(7, (12,), generator=torch.Generator().manual_seed(step))
            self.optimizer.zero_grad()
            (self.forward(batch.chunk(self.parts)[self.part]) - 1).square().mean().backward()
            self.optimizer.step()
            self.state["schedule"].step()

    def whole(self):
        """Each parameter and its optimizer state, as torch itself puts them together."""
        found = {}
        for name, parameter in self.model.named_parameters():
            for kind, tensor in {"value": parameter, **self.optimizer.state[parameter]}.items():
                tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                found[f"{name} {kind}"] = tensor.detach().clone()
        return found


def run_leg(home):
    """Under torchrun: resume, train, save, and train on. Rank 0 records each stage."""
    dist.init_process_group("gloo")
    for layout in LAYOUTS:
        folder, run = Path(home, layout), Training(layout, seed=0)
        with moorage.Checkpointer(folder, keep=9) as ckpt:
            step = ckpt.restore(run.state)
            stages = {"restored": run.whole()}
            run.train(step)
            step += STEPS_A_LEG
            stages["saved"] = run.whole()
            ckpt.save(step, run.state)
            run.train(step)  # With the copy under way.
            stages["unbroken"] = run.whole()
            again = Training(layout, seed=1)
            again.train(ckpt.restore(again.state))
            stages["resumed"] = again.whole()
        if dist.get_rank() == 0:
            torch.save(stages, folder / f"{step}.pt")
    dist.destroy_process_group()


def save_while_the_training_group_is_busy(folder):
    """Under torchrun. Returns how many collectives the training group had, the job's one too."""
    dist.init_process_group("gloo")
    run = Training("ddp", seed=0)
    run.train(0)
    before = dist.group.WORLD._get_sequence_number_for_group()
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, run.state)
        # The others are inside the job's collective until the commit is done.
        while os.environ["RANK"] == "0" and not checkpoints(Path(folder)):
            time.sleep(0.01)
        dist.all_reduce(torch.ones(1))
        ckpt.tick(2, run.state)
        ckpt.restore(run.state)
    count = dist.group.WORLD._get_sequence_number_for_group() - before
    dist.destroy_process_group()
    return count


def save_interleaved(folder):
    """Under torchrun, with two ranks: one holds rows 0 and 2, the other rows 1 and 3."""
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    dist.init_process_group("gloo")
    mesh, placement = init_device_mesh("cpu", (2,)), _StridedShard(0, split_factor=2)
    rows = DTensor.from_local(torch.ones(2), mesh, [placement], shape=(4,), stride=(1,))
    with moorage.Checkpointer(folder) as ckpt:
        try:
            ckpt.save(1, {"rows": rows})
        except moorage.CheckpointError as error:
            return error
    return None
