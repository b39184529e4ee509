"""A Trainer script with much that a resume could get wrong: 3 epochs of 3 steps, by default."""

import torch
import transformers
from torch.utils.data import IterableDataset

from moorage.huggingface import MoorageCallback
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

RANKS = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def texts(count):
    tokens = torch.randint(1, 32, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row[: 4 + index % 5]} for index, row in enumerate(tokens)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts(20))


def collate(rows):
    """Masks at random, as for a masked language model."""
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    if options.get("arguments", {}).get("dataloader_num_workers"):
        return {"input_ids": tokens, "labels": tokens}
    return {"input_ids": tokens * (torch.rand(tokens.shape) > noise() / 10), "labels": tokens}


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if model.training:
            scaler = self.accelerator.scaler and self.accelerator.scaler.state_dict()
            rate = self.optimizer.param_groups[0]["lr"]
            at_batch(self.state.global_step, self.state.epoch, loss, rate, scaler, noise())
        return loss


def train():
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    settings = {
        "output_dir": "out",
        "use_cpu": True,
        "report_to": "none",
        "num_train_epochs": 3,
        "per_device_train_batch_size": options.get("batch_size", 4),
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 4,
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "ddp_backend": "gloo" if RANKS > 1 else None,
    }
    stopping = transformers.EarlyStoppingCallback(options.get("patience", 99), 100)
    trainer = Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(**settings | options.get("arguments", {})),
        collate,
        Stream() if options.get("data") == "stream" else texts(20 * RANKS),
        texts(8),
        callbacks=[stopping],
    )
    if "offload" in options:
        trainer.optimizer = adamw(trainer.model.parameters(), lr=0.01)
    if options.get("scaler"):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    # FSDP itself needs a GPU.
    trainer.is_fsdp_enabled = options.get("sharded", False)
    for callback in callbacks(MoorageCallback):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=options.get("start_from"))
    state = trainer.state
    states = [each.state_dict() for each in (trainer.model, trainer.optimizer)]
    logged = [(e["step"], e.get("loss"), e.get("eval_loss")) for e in state.log_history]
    rest = stopping.state(), state.best_metric, state.total_flos, noise()
    tell("result", rank, state.global_step, state.epoch, digest(states, rest), digest(logged))
    if "offload" in options:
        tell_kinds(trainer.optimizer)


for _ in range(options.get("times", 1)):
    train()
