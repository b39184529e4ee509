"""The training that every contender does: distilgpt2 in bf16, on one sentence."""

from pathlib import Path
from typing import Any

import torch
import transformers

NAME = "distilbert/distilgpt2"
# Short, so that a step is mostly the optimizer's.
TEXT = "The harbour master kept a ledger of every boat that moored there before the storm"
# The rate is low enough that the loss is still falling at the last step.
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
# An FP32 master weight and two moments.
STATE_BYTES_PER_PARAM = 12
CACHED_SHARE = 1 / 4


class Training:
    """Forward and backward; a contender adds `attach` and `update`."""

    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Without dropout, the contenders' losses can be compared.
        self.model = transformers.GPT2LMHeadModel.from_pretrained(
            NAME, dtype=torch.bfloat16, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        ).train()
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        self._tokens = tokenizer(TEXT, return_tensors="pt").input_ids
        self.params = sum(parameter.numel() for parameter in self.model.parameters())
        self.state_bytes = self.params * STATE_BYTES_PER_PARAM
        self.cache_bytes = int(self.state_bytes * CACHED_SHARE)

    def forward(self) -> torch.Tensor:
        return self.model(self._tokens, labels=self._tokens, use_cache=False).loss

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def update(self) -> None:
        raise NotImplementedError


class WithMoorage(Training):
    def attach(self, *folders: Path) -> None:
        # DeepSpeed's Python need not have it; and so its modules count as our memory.
        from moorage.offload import OffloadedAdamW

        self.optimizer = OffloadedAdamW(
            self.model.parameters(), **ADAMW, paths=folders, host_cache=self.cache_bytes
        )

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
