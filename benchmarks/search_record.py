"""Records SmolLM2-135M's trees, for benchmarks/search.py to replay. It takes 35 minutes of a core.

    benchmarks/search_record.py WORK PROBLEMS

The folder WORK keeps the sampled text, so a recording that is stopped goes on where it was.
"""

import json
import lzma
import sys
from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import torch
from search_problems import conversation, worked_problem
from search_recorded import TREES, VERSION
from search_sampler import MOST_STEPS, STEP_TOKENS, Sampler, Step

from moorage.llm.search import scorers
from moorage.llm.search.answers import Answers
from moorage.llm.search.similarity import Embedder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# Problems that are sampled together.
GROUP = 8


def kept(path: Path, make: Callable[[], object]):
    if not path.exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(make()))
        draft.replace(path)
    return json.loads(path.read_text())


def sampled(sampler: Sampler, seeds: range) -> list[dict]:
    def plain(step: Step) -> dict:
        text = sampler.tokenizer.decode(step.ids, skip_special_tokens=True)
        return vars(step) | {"text": text, "children": list(map(plain, step.children))}

    chats = [conversation(worked_problem(seed).question) for seed in seeds]
    prompts = sampler.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return list(map(plain, sampler.trees(prompts, seed=seeds[0])))


def forks(step: dict) -> list[str]:
    """The texts of the steps that have siblings."""
    own = [each["text"] for each in step["children"]] if len(step["children"]) > 1 else []
    return own + [text for each in step["children"] for text in forks(each)]


def packed(tree: dict, seed: int, embedder: Embedder) -> list:
    """Scored, compared and graded by the product's own code, and then without its text."""
    answers, expected = Answers(), str(worked_problem(seed).answer)
    vectors = dict(zip(forks(tree), embedder(forks(tree)), strict=True))

    def pack(step: dict, before: str) -> list:
        solution, tokens = before + step["text"], len(step["ids"])
        seen = scorers.Step(solution, step["text"], 0, step["logprob"] / (tokens or 1))
        (score,) = scorers.logprob("", [seen], [])
        answer = answers.number(solution) if step["ended"] else None
        if answer is not None:
            answer = 0 if answers.is_right(solution, expected) else answer + 1
        pairs = combinations([each["text"] for each in step["children"]], 2)
        # Rounded down, so that no cosine crosses a threshold.
        cosines = [int(100 * vectors[one] @ vectors[other]) for one, other in pairs]
        children = [pack(each, solution) for each in step["children"]]
        return [
            step["count"],
            tokens,
            round(1000 * score),
            step["ended"],
            answer,
            cosines,
            children,
        ]

    return pack(tree, "")


def record(work: Path, problems: int) -> None:
    sampler, embedder, trees = Sampler(MODEL), Embedder(EMBEDDER, "cpu"), []
    work.mkdir(exist_ok=True)
    for first in range(0, problems, GROUP):
        seeds = range(first, first + GROUP)
        texts = kept(work / f"{first}.text", lambda seeds=seeds: sampled(sampler, seeds))
        pairs = zip(texts, seeds, strict=True)
        trees += kept(work / f"{first}.packed", lambda p=pairs: [packed(*at, embedder) for at in p])
    recording = {"version": VERSION, "model": MODEL, "step_tokens": STEP_TOKENS}
    recording |= {"solution_tokens": STEP_TOKENS * MOST_STEPS, "trees": trees}
    TREES.write_bytes(lzma.compress(json.dumps(recording, separators=(",", ":")).encode()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(Path(sys.argv[1]), int(sys.argv[2]))
