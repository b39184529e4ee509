"""A stand-in for an OpenAI-compatible server, whose model adds two numbers, a word to a token."""

import json
import random
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SOLUTION_TOKENS = 12
FLAGS = "--model=adder", "--template=none", "--step-tokens=4", "--solution-tokens=16"


def write_problems(path, count):
    """Problem N adds N and 100."""
    lines = ({"question": f"Add {n} and 100.", "answer": n + 100} for n in range(1, count + 1))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def stored(folder):
    """The whole lines of results, as anyone would read them."""
    files = (path.read_text().split("\n")[1:-1] for path in sorted(folder.glob("results-*.jsonl")))
    return [json.loads(line) for lines in files for line in lines]


def problem_of(body):
    return int(re.search(r"Add (\d+)", body["prompt"])[1])


def completion(body):
    """A slip is unlikely to the model, and spoils the answer."""
    chance, words = random.Random(body["seed"]), re.findall(r" (sound|slip)", body["prompt"])
    new = []
    while len(new) < body["max_tokens"] and len(words) + len(new) < SOLUTION_TOKENS - 1:
        new.append("slip" if chance.random() < 0.04 else "sound")
    if finished := len(new) < body["max_tokens"]:
        new.append(f"\\boxed{{{problem_of(body) + 100 + (words + new).count('slip')}}}")
    choice = {"text": "".join(f" {word}" for word in new)}
    choice["finish_reason"] = "stop" if finished else "length"
    if body.get("logprobs"):
        choice["logprobs"] = {"token_logprobs": [-3 if word == "slip" else -0.1 for word in new]}
    return {"choices": [choice], "usage": {"completion_tokens": len(new)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = completion(body)
        with server.lock:
            server.heard.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        tokens = reply["usage"]["completion_tokens"]
        status, reply, *headers = server.meddle(body, reply) or (200, reply)
        if status not in (429, 503):
            with server.lock:
                server.generated[problem_of(body)] += tokens
        if status:
            with suppress(OSError):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Adder(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.lock, self.heard, self.generated = threading.Lock(), [], Counter()
        # It may change the reply, or give (status, reply, *headers). Status 0 hangs up.
        self.meddle = lambda body, reply: None
        self.held, self.release = set(), threading.Event()

    def hold(self, *problems):
        def meddle(body, _):
            if problem_of(body) in problems:
                self.held.add(problem_of(body))
                self.release.wait()

        self.meddle = meddle

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()
