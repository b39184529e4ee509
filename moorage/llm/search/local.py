"""Generates with a transformers model in this process."""

import random
from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from moorage.errors import MoorageError
from moorage.llm.search.backend import Outcome, Refused, Reply, Request
from moorage.llm.search.extra import network, package, pretrained
from moorage.llm.search.settings import Settings


class _Sampler:
    """Draws each row's token with the row's own seed, so that the batch does not decide it."""

    def __init__(self, requests: Sequence[Request], settings: Settings, ends: list[int]) -> None:
        self._torch = package("torch")
        self._requests, self._settings, self._ends = requests, settings, ends
        self._chances = [random.Random(each.seed) for each in requests]
        self.tokens: list[list[int]] = [[] for _ in requests]
        self.logprobs: list[list[float]] = [[] for _ in requests]

    def is_finished(self, row: int) -> bool:
        return bool(self.tokens[row]) and self.tokens[row][-1] in self._ends

    def _is_open(self, row: int) -> bool:
        return len(self.tokens[row]) < self._requests[row].most_tokens and not self.is_finished(row)

    def __call__(self, _ids: Any, logits: Any) -> Any:
        """Leaves `generate` one token to choose in each row: an end, once the row has its most."""
        torch, top_p = self._torch, self._settings.top_p
        rows = [row for row in range(len(logits)) if self._is_open(row)]
        logprobs = logits[rows].float().log_softmax(-1)
        shares = (logprobs / self._settings.temperature).softmax(-1)
        if top_p < 1:
            falling = shares.sort(descending=True).values
            last = (falling.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=len(logits[0]) - 1)
            shares = shares * (shares >= falling.gather(1, last))
        ladder = shares.cumsum(-1)
        luck = torch.tensor([1 - self._chances[row].random() for row in rows])
        drawn = torch.searchsorted(ladder, luck.to(ladder)[:, None] * ladder[:, -1:])
        chosen = [self._ends[0]] * len(logits)
        found = drawn[:, 0].tolist(), logprobs.gather(1, drawn)[:, 0].tolist()
        for row, token, logprob in zip(rows, *found, strict=True):
            chosen[row] = token
            self.tokens[row].append(token)
            self.logprobs[row].append(logprob)
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(chosen)), chosen] = 0
        return forced


class Local:
    def __init__(self, settings: Settings, batch: int, device: str | None) -> None:
        self._settings, self._batch = settings, batch
        self._model = network("AutoModelForCausalLM", "--model", settings.model, device)
        self._tokenizer = pretrained("AutoTokenizer", "--model", settings.model)
        ends = self._model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]
        self._ends = [each for each in ends if each is not None]
        if not self._ends:
            raise MoorageError(f"--model={settings.model}: it has no token that ends a text")
        # The model's own penalties and cut-offs would apply before the sampler.
        self._model.generation_config = package("transformers").GenerationConfig(
            eos_token_id=self._ends, pad_token_id=self._ends[0]
        )
        config = self._model.config.get_text_config()
        self._context_tokens = getattr(config, "max_position_embeddings", None) or 1 << 40

    def generate(self, requests: Sequence[Request]) -> list[Outcome]:
        prompts = self._tokenizer([each.text for each in requests], verbose=False).input_ids
        outcomes: dict[int, Outcome] = {}
        waiting = []
        for at in sorted(range(len(requests)), key=lambda at: -len(prompts[at])):
            if (tokens := len(prompts[at]) + requests[at].most_tokens) > self._context_tokens:
                outcomes[at] = Refused(
                    f"it may take {tokens:,} tokens, and the model has room for "
                    f"{self._context_tokens:,}; lower --solution-tokens"
                )
            else:
                waiting.append(at)
        while waiting:
            room = self._context_tokens - len(prompts[waiting[0]])
            rows = [at for at in waiting if requests[at].most_tokens <= room]
            # A batch runs until its longest is done, so steps do not go with whole solutions.
            whole = [requests[at].most_tokens > self._settings.step_tokens for at in rows]
            rows = list(compress(rows, (each == whole[0] for each in whole)))[: self._batch]
            replies = self._batched([requests[at] for at in rows], [prompts[at] for at in rows])
            outcomes.update(zip(rows, replies, strict=True))
            waiting = [at for at in waiting if at not in outcomes]
        return [outcomes[at] for at in range(len(requests))]

    def _batched(self, requests: list[Request], prompts: list[list[int]]) -> list[Reply]:
        torch, device = package("torch"), self._model.device
        width = max(map(len, prompts))
        padded = [[self._ends[0]] * (width - len(ids)) + ids for ids in prompts]
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
        sampler = _Sampler(requests, self._settings, self._ends)
        try:
            self._model.generate(
                input_ids=torch.tensor(padded, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=max(each.most_tokens for each in requests),
                logits_processor=[sampler],
            )
        except torch.OutOfMemoryError:
            raise MoorageError(
                f"{device} has no memory for {len(requests)} sequences; lower --batch, and rerun"
            ) from None
        replies = []
        for row, (ids, new) in enumerate(zip(prompts, sampler.tokens, strict=True)):
            finished = sampler.is_finished(row)
            text = self._continuation(ids, new[:-1] if finished else new)
            replies.append(Reply(text, len(new), finished, fmean(sampler.logprobs[row])))
        return replies

    def _continuation(self, prompt: list[int], new: list[int]) -> str:
        """By itself, a text would lose its first space to SentencePiece."""
        before, after = self._tokenizer.batch_decode(
            [prompt[-8:], prompt[-8:] + new], clean_up_tokenization_spaces=False
        )
        return str(after[len(before) :])
