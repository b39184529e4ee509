"""Fine-tunes a language model whose optimizer state is mostly on disk. Submit finetune.sh."""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moorage
from moorage.offload import OffloadedAdamW

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__), help="what to learn")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tokens", type=int, default=64, help="in a step")
parser.add_argument("--host-cache", default="200M")
parser.add_argument("--paths", nargs="+", help="by default, the site's")
parser.add_argument("--check", action="store_true", help="then train again with torch's AdamW")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
text = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids, device=device)


def load_model() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device).train()


def backward(model: torch.nn.Module, step: int) -> float:
    # The step decides the batch and the dropout, so a resumed run draws what an unbroken one would.
    torch.manual_seed(step)
    start = int(torch.randint(max(1, len(text) - args.tokens), ()))
    batch = text[None, start : start + args.tokens]
    model.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return loss.item()


def train_in_memory() -> torch.nn.Module:
    """The usual mixed precision: AdamW on FP32 copies of the weights."""
    model = load_model()
    masters = copy.deepcopy(model).to("cpu", torch.float32)
    optimizer = torch.optim.AdamW(masters.parameters(), lr=1e-4, fused=True)
    for step in range(args.steps):
        backward(model, step)
        for master, weights in zip(masters.parameters(), model.parameters(), strict=True):
            master.grad = weights.grad.to(master)
        optimizer.step()
        model.load_state_dict(masters.state_dict())
    return model


model = load_model()
optimizer = OffloadedAdamW(
    model.parameters(), lr=1e-4, paths=args.paths, host_cache=args.host_cache
)
state = {"model": model, "optimizer": optimizer}

with moorage.Checkpointer(every=600, keep=1, pool="128M") as ckpt:
    start = ckpt.restore(state)
    print(f"starting at step {start}", flush=True)
    for step in range(start, args.steps):
        loss = backward(model, step)
        optimizer.step()
        print(f"step {step}: loss {loss:.3f}", flush=True)
        ckpt.tick(step + 1, state)

for place, size_bytes in optimizer.placement.items():
    print(f"{size_bytes >> 20:6} MiB of state in {place}")
optimizer.close()
if args.check:
    is_equal = all(map(torch.equal, model.parameters(), train_in_memory().parameters()))
    print(f"bit-equal to in-memory AdamW: {'yes' if is_equal else 'no'}")
    raise SystemExit(not is_equal)
