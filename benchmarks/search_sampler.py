"""Samples whole trees from a Llama model on one CPU core.

Samples that agree so far are computed once, as one row with a count, and the prompts' keys and
values are kept once for all rows. That changes the cost and not the distribution.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, DynamicCache

STEP_TOKENS = 32
MOST_STEPS = 6
TEMPERATURE = 0.7
# A step is continued once for each 1/PARTICLES of the probability that it holds, within bounds.
PARTICLES = 64
MOST_SAMPLES = 32
MOST_ROWS = 768


@dataclass
class Step:
    ids: list[int] = field(default_factory=list)
    logprob: float = 0.0
    # How many of its parent's samples were this very step.
    count: int = 0
    ended: bool = False
    children: list["Step"] = field(default_factory=list)


@dataclass
class Row:
    prompt: int
    parent: Step
    # The probability that each of the parent's samples stands for.
    mass: float
    count: int
    token: int
    ids: list[int] = field(default_factory=list)
    logprob: float = 0.0


class Sampler:
    def __init__(self, name: str) -> None:
        AttentionInterface.register("shared_prompts", self.attend)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        config = self.model.config
        shape = (config.num_key_value_heads, STEP_TOKENS * MOST_STEPS, config.head_dim)
        self.own = torch.empty(config.num_hidden_layers, 2, MOST_ROWS, *shape)

    def attend(self, module, query, key, value, _mask, scaling, **_):
        """Attention to the prompts, which is one product for all rows, and to each row's own."""
        rows, groups, width = len(query), key.shape[1], key.shape[3]
        keys, values = self.own[module.layer_idx, :, :rows, :, : self.at + 1]
        keys[:, :, -1], values[:, :, -1] = key[:, :, 0], value[:, :, 0]
        shared_keys, shared_values = self.shared[module.layer_idx]
        query = query.reshape(rows, groups, -1, width) * scaling
        far = query.transpose(0, 1).reshape(groups, -1, width) @ shared_keys.mT
        far = far.add_(self.mask).view(groups, rows, -1, far.shape[-1])
        weights = torch.cat([far, (query @ keys.mT).transpose(0, 1)], dim=-1).softmax(-1)
        far, near = weights.split([far.shape[-1], self.at + 1], dim=-1)
        far = (far.flatten(1, 2) @ shared_values).view(groups, rows, -1, width)
        return (far.transpose(0, 1) + near.transpose(0, 1) @ values).reshape(rows, 1, -1), None

    def read(self, prompts: list[list[int]]) -> torch.Tensor:
        """Fills the shared cache with all but each prompt's last token. Gives who sees what."""
        common = next(at for at, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
        parts = [(-1, 0, prompts[0][:common])]
        parts += [(number, common, ids[common:-1]) for number, ids in enumerate(prompts)]
        owner = torch.tensor([number for number, _, ids in parts for _ in ids])
        sees = ((owner[:, None] == owner) | (owner < 0)).tril()
        self.model.set_attn_implementation("sdpa")
        cache = self.model.model(
            torch.tensor([[token for _, _, ids in parts for token in ids]]),
            position_ids=torch.tensor([[at + n for _, at, ids in parts for n in range(len(ids))]]),
            attention_mask=sees[None, None],
            cache=DynamicCache(),
        ).past_key_values
        self.shared = [(layer.keys[0], layer.values[0]) for layer in cache.layers]
        self.model.set_attn_implementation("shared_prompts")
        seen = (torch.arange(len(prompts))[:, None] == owner) | (owner < 0)
        return torch.where(seen, 0.0, -math.inf)

    @torch.inference_mode()
    def trees(self, prompts: list[list[int]], seed: int) -> list[Step]:
        """A tree for each of two or more prompts."""
        chance = torch.Generator().manual_seed(seed)
        masks, roots = self.read(prompts), [Step() for _ in prompts]
        rows = [
            Row(number, root, 1 / MOST_SAMPLES, MOST_SAMPLES, prompts[number][-1])
            for number, root in enumerate(roots)
        ]
        self.at = 0
        while rows:
            heads = self.model.model.layers[0].self_attn.num_key_value_groups
            self.mask = masks[[row.prompt for row in rows]].repeat_interleave(heads, dim=0)
            logits = self.model(
                torch.tensor([[row.token] for row in rows]),
                position_ids=torch.tensor([[len(prompts[r.prompt]) - 1 + self.at] for r in rows]),
                use_cache=False,
            ).logits[:, 0]
            self.at += 1
            pairs = zip(rows, logits, strict=True)
            rows = self.seat([self.advance(row, scores.float(), chance) for row, scores in pairs])
        return roots

    def advance(self, row: Row, logits: torch.Tensor, chance: torch.Generator) -> list[Row]:
        """The rows that this one becomes with its next token."""
        logprobs = logits.log_softmax(0)
        ladder = (logits / TEMPERATURE).softmax(0).cumsum(0)
        drawn = torch.searchsorted(ladder, torch.rand(row.count, generator=chance) * ladder[-1])
        following = []
        for token, count in Counter(drawn.tolist()).items():
            ids, logprob = [*row.ids, token], row.logprob + float(logprobs[token])
            ended = token == self.tokenizer.eos_token_id
            if not ended and len(ids) < STEP_TOKENS:
                following.append(Row(row.prompt, row.parent, row.mass, count, token, ids, logprob))
                continue
            step = Step(ids, logprob, count, ended)
            row.parent.children.append(step)
            if not ended and self.at < STEP_TOKENS * MOST_STEPS:
                mass = row.mass * count
                samples = max(1, min(MOST_SAMPLES, round(mass * PARTICLES)))
                following.append(Row(row.prompt, step, mass / samples, samples, token))
        return following

    def seat(self, heirs: list[list[Row]]) -> list[Row]:
        """Packs the rows at the cache's front, and copies only those that move or fork."""
        total = sum(map(len, heirs))
        seats = {at: rows[0] for at, rows in enumerate(heirs[:total]) if rows}
        free = (at for at in range(total) if at not in seats)
        for old, rows in enumerate(heirs):
            for row in rows[1 if old < total else 0 :]:
                new = next(free)
                self.own[:, :, new, :, : self.at] = self.own[:, :, old, :, : self.at]
                seats[new] = row
        return [seats[at] for at in range(total)]
