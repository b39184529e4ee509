"""A Lightning script with much that a resume could get wrong: 3 epochs of 3 steps, by default."""

import importlib

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from moorage.lightning import MoorageCallback
from tests.frameworks.programs.script import (
    adamw,
    at_batch,
    callbacks,
    digest,
    noise,
    options,
    rank,
    tell,
    tell_kinds,
)

L = importlib.import_module(options.get("package", "lightning.pytorch"))
RANKS = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


class Points(Dataset):
    def __init__(self, count, noisy=True):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noisy = noisy

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + (noise() / 10 if self.noisy else 0)


class Stream(IterableDataset):
    def __iter__(self):
        points = Points(20)
        return (points[index] for index in torch.randperm(20))


class Counted:
    """A loader with a state, which must never be asked for a batch twice."""

    def __init__(self):
        self.served = 0

    def __len__(self):
        return 5

    def __iter__(self):
        while True:
            self.served += 1
            yield torch.full((4, 4), self.served / 10)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def loaders():
    kind, size = options.get("data"), options.get("batch_size", 4)
    train, val = {"shuffle": True}, {}
    if kind == "workers":
        train |= {"num_workers": 1}
    if kind == "persistent":
        val = {"num_workers": 1, "persistent_workers": True}
        train |= val
    if kind == "generator":
        train |= {"generator": torch.Generator().manual_seed(5)}
    loader = DataLoader(Points(20 * RANKS, noisy=kind != "persistent"), size, **train)
    if kind == "stream":
        loader = DataLoader(Stream(), size)
    if kind == "cycled":
        loader = [loader, DataLoader(Points(12), size, shuffle=True)]
    return Counted() if kind == "stateful" else loader, DataLoader(Points(8, False), 4, **val)


class Net(L.LightningModule):
    def __init__(self, width, activation):
        super().__init__()
        # A class can only be pickled, which Lightning's own loading refuses too.
        is_read_by_lightning = options.get("export") or options.get("tune")
        self.save_hyperparameters(ignore=["activation"] if is_read_by_lightning else [])
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Linear(4, width),
            nn.Identity() if options.get("swa") else nn.BatchNorm1d(width),
            activation(),
            nn.Dropout(),
            nn.Linear(width, 1),
        )

    def loss(self, batch):
        x = sum(batch) if isinstance(batch, list) else batch
        return (self.layers(x).squeeze() - x.sum(1)).float().pow(2).mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * (1 + noise())
        self.log("train_loss", loss, on_epoch=True, on_step=False, batch_size=4, sync_dist=True)
        rates = [group["lr"] for each in self.trainer.optimizers for group in each.param_groups]
        scaler = self.trainer.precision_plugin.state_dict()
        at_batch(self.global_step, self.current_epoch, batch_idx, loss, rates, scaler)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4, sync_dist=True)

    def on_train_epoch_end(self):
        tell("step", "epoch", self.current_epoch, rank, digest(self.trainer.callback_metrics))

    def configure_optimizers(self):
        optimizer = adamw(self.parameters(), lr=0.05)
        if options.get("zero"):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW)
        schedulers = torch.optim.lr_scheduler
        each_step = schedulers.MultiStepLR(optimizer, [2, 5, 7], 0.9)
        if options.get("swa"):
            return [optimizer], [schedulers.ExponentialLR(optimizer, 0.9)]
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return [optimizer], [
            {"scheduler": each_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "train_loss"},
        ]


class ManualNet(Net):
    def __init__(self, width, activation):
        super().__init__(width, activation)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for period, optimizer in enumerate(self.optimizers(), 2):
            if batch_idx % period == 1:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return torch.optim.AdamW(parameters[:2]), torch.optim.SGD(parameters[2:], 0.01, 0.9)


class Thaw(L.Callback):
    def setup(self, trainer, module, stage):
        module.layers[0].requires_grad_(False)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 0:
            module.layers[0].requires_grad_(True)


def fit():
    L.seed_everything(rank, verbose=False)
    model = (ManualNet if options.get("manual") else Net)(8, torch.nn.Tanh)
    stopping = L.callbacks.EarlyStopping("val_loss", 100, options.get("patience", 99))
    others = [stopping]
    settings = {"max_epochs": 3, "accumulate_grad_batches": 1 if options.get("manual") else 2}
    if options.get("averaging"):
        others.append(L.callbacks.WeightAveraging())
        others.append(L.callbacks.GradientAccumulationScheduler({0: 2, 1: 3}))
        settings["accumulate_grad_batches"] = 1
    if options.get("swa"):
        others += [L.callbacks.StochasticWeightAveraging(0.01, 1, device=None), Thaw()]
    if options.get("scaler"):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        settings["plugins"] = [L.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    if options.get("finder"):
        others.append(L.callbacks.LearningRateFinder())
    if RANKS > 1:
        settings |= {"strategy": "ddp", "devices": RANKS}
    if options.get("sharded"):
        settings["strategy"] = L.strategies.ModelParallelStrategy()
    trainer = L.Trainer(
        accelerator="cpu",
        logger=False,
        enable_model_summary=False,
        callbacks=[*callbacks(MoorageCallback), *others],
        **settings | options.get("trainer", {}),
    )
    if options.get("tune"):
        model.lr = 0.1
        L.tuner.Tuner(trainer).lr_find(model, *loaders(), num_training=3, update_attr=False)
    trainer.fit(model, *loaders(), ckpt_path=options.get("start_from"))
    states = [each.state_dict() for each in [model, *trainer.optimizers, stopping]]
    tell("result", rank, trainer.global_step, trainer.current_epoch, digest(states, noise()))
    if "offload" in options:
        tell_kinds(trainer.optimizers[0])
    if options.get("export"):
        trainer.save_checkpoint(options["export"])


for _ in range(options.get("times", 1)):
    fit()
