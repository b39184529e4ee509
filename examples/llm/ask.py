"""Waits for a vLLM server, sends it a batch of prompts, and saves its answers and its counters."""

import argparse
import http.client
import json
import os
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

PLACES = "a lighthouse", "a night train", "a flooded mine", "an observatory", "a ferry", "a bakery"
FORMS = (
    "Write a story about a storm at {}.",
    "List ten things that can go wrong in {}, and how to prevent each.",
    "Describe {} in one sentence.",
    "Explain to a child how {} works.",
)
# Enough to keep a queue at the server, which decides how many run at once.
IN_FLIGHT = 512
# Clusters often set http_proxy, and the server is on this node.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_prompts(path: Path | None) -> list[str]:
    if path is None:
        return [form.format(place) for place in PLACES for form in FORMS]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"ask.py: {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"ask.py: {path}: not UTF-8 text")
    if "\0" in text:
        sys.exit(f"ask.py: {path}: not UTF-8 text")
    prompts = [line.strip() for line in text.split("\n") if line.strip()]
    return prompts or sys.exit(f"ask.py: {path}: it has no prompts")


def call(url: str, body: dict | None = None, timeout_s: float | None = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    headers["Authorization"] = f"Bearer {os.environ.get('VLLM_API_KEY', '')}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with OPENER.open(request, timeout=timeout_s) as response:
        return response.read()


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_model(url: str, server_pid: int | None) -> str:
    while server_pid is None or is_alive(server_pid):
        try:
            return json.loads(call(f"{url}/v1/models", timeout_s=5))["data"][0]["id"]
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(0.5)
    sys.exit("ask.py: the server ended before it was ready")


def ask(url: str, model: str, prompt: str, max_tokens: int) -> dict:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": max_tokens,
        "return_token_ids": True,
    }
    try:
        (choice,) = json.loads(call(f"{url}/v1/chat/completions", body))["choices"]
    except urllib.error.HTTPError as error:
        # One prompt that is too long should not cost the others their answers.
        return {"prompt": prompt, "error": error.read().decode(errors="replace")}
    answer = {"prompt": prompt, "answer": choice["message"]["content"]}
    return answer | {"finish_reason": choice["finish_reason"], "token_ids": choice["token_ids"]}


def ask_all(url: str, model: str, prompts: list[str], max_tokens: int, path: Path) -> list[str]:
    """Returns the errors. The answers are in the prompts' order."""
    errors = []
    with path.open("w", buffering=1) as file, ThreadPoolExecutor(IN_FLIGHT) as pool:
        for answer in pool.map(lambda prompt: ask(url, model, prompt, max_tokens), prompts):
            print(json.dumps(answer), file=file)
            if "error" in answer:
                errors.append(answer["error"])
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="a file with a prompt on each line")
    parser.add_argument("--check", action="store_true", help="only read the prompts")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--server-pid", type=int, help="stop waiting if this process ends")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--out", type=Path, default=Path(), help="a folder")
    args = parser.parse_args()
    prompts = read_prompts(args.prompts)
    if args.check:
        return
    answers = args.out / "answers.jsonl"
    try:
        model = wait_for_model(args.url, args.server_pid)
        print(f"sending {len(prompts)} prompts", flush=True)
        began = time.monotonic()
        errors = ask_all(args.url, model, prompts, args.max_tokens, answers)
        print(
            f"{len(prompts) - len(errors)} answers in {time.monotonic() - began:.1f} s: {answers}"
        )
        (args.out / "metrics.txt").write_bytes(call(f"{args.url}/metrics"))
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"ask.py: {args.url}: {error}")
    if errors:
        sys.exit(f"ask.py: the server refused {len(errors)} of the prompts; the first: {errors[0]}")


if __name__ == "__main__":
    main()
