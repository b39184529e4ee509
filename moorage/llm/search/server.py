"""Generates through the completions API of an OpenAI-compatible server."""

import http.client
import os
import random
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from statistics import fmean
from urllib.parse import urlsplit

import msgspec

from moorage.errors import BadInputError, MoorageError
from moorage.llm.search.backend import Lost, Outcome, Refused, Reply, Request
from moorage.llm.search.settings import Settings
from moorage.units import format_count, format_time, printable

KEY_VARIABLE = "MOORAGE_LLM_API_KEY"
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 60
_MAX_REPLY_BYTES = 1 << 26
# With these the server says that it has not started on the request.
_BUSY = 429, 503
_BAD_REQUEST = 400, 413, 422
# Beside the 5xx: a timeout, and TGI's status for a generation that failed.
_FAILED = 408, 424
_OLLAMA = (
    "moorage: Ollama puts each request in its model's template, and so spoils half a solution, "
    "unless the Modelfile has TEMPLATE {{ .Prompt }}"
)


class _Token(msgspec.Struct):
    logprob: float | None = None


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None
    # llama.cpp gives them as the chat API does.
    content: list[_Token] | None = None


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None
    system_fingerprint: str | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would take the key to another host."""

    def redirect_request(self, *_: object) -> None:
        return None


class _NotStartedError(Exception):
    def __init__(self, reason: str, wait_s: float = 0) -> None:
        self.reason, self.wait_s = reason, wait_s


class Server:
    def __init__(
        self, url: str, settings: Settings, batch: int, timeout_s: float, retries: int
    ) -> None:
        self._url, self._settings = _endpoint(url), settings
        self._batch, self._timeout_s, self._retries = batch, timeout_s, retries
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInputError(f"{KEY_VARIABLE} has a character that no key has")
        # Clusters often set http_proxy, which cannot reach this node's loopback.
        here = urlsplit(self._url).hostname in ("localhost", "127.0.0.1", "::1")
        proxies = urllib.request.ProxyHandler({} if here else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)
        self._failed_batches = 0
        self._takes_top_p = True
        self._warning = threading.Lock()

    def generate(self, requests: Sequence[Request]) -> list[Outcome]:
        # Its threads are daemons, so neither Ctrl-C nor an error waits for a slow request.
        with ThreadPool(min(self._batch, len(requests))) as pool:
            outcomes = list(pool.imap(self._complete, requests))
        lost = [each for each in outcomes if isinstance(each, Lost)]
        self._failed_batches = self._failed_batches + 1 if len(lost) == len(outcomes) else 0
        if self._failed_batches > self._retries:
            raise self._given_up(lost[0].reason)
        if lost:
            _back_off(max(0, self._failed_batches - 1))
        return outcomes

    def _complete(self, request: Request) -> Outcome:
        attempt = 0
        while True:
            try:
                return self._ask(request)
            except _NotStartedError as error:
                if attempt == self._retries:
                    raise self._given_up(error.reason) from None
                _back_off(attempt, error.wait_s)
                attempt += 1

    def _ask(self, request: Request) -> Outcome:
        """TGI refuses a top_p of 1. Others must be sent it, or they would use a lower one."""
        if self._takes_top_p:
            outcome = self._post(request, top_p=self._settings.top_p)
            refused = isinstance(outcome, Refused) and "top_p" in outcome.reason
            if not (refused and self._settings.top_p == 1):
                return outcome
            self._takes_top_p = False
        return self._post(request)

    def _given_up(self, reason: str) -> MoorageError:
        tries = format_count(self._retries + 1, "attempt")
        return MoorageError(f"{self._url}: {reason}, after {tries}; a rerun goes on from here")

    def _post(self, request: Request, **sampling: float) -> Outcome:
        settings = self._settings
        body = {
            "model": settings.model,
            "prompt": request.text,
            "max_tokens": request.most_tokens,
            "temperature": settings.temperature,
            "seed": request.seed,
            **sampling,
        }
        if settings.scorer == "logprob":
            # Some servers take 0 for none.
            body["logprobs"] = 1
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        post = urllib.request.Request(self._url, msgspec.json.encode(body), headers)
        try:
            try:
                with self._opener.open(post, timeout=self._timeout_s) as response:
                    data = response.read(_MAX_REPLY_BYTES)
            except urllib.error.HTTPError as error:
                with error:
                    return self._failure(error)
            completion = msgspec.json.decode(data, type=_Completion)
        # urllib wraps only what fails before the request is sent in full.
        except urllib.error.URLError as error:
            reason = getattr(error.reason, "strerror", None) or error.reason
            raise _NotStartedError(self._shown(reason)) from None
        except TimeoutError:
            return Lost(f"no reply in {format_time(self._timeout_s)} (--timeout)")
        except (OSError, http.client.HTTPException) as error:
            return Lost(f"the connection broke ({self._shown(error)})")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return Lost(f"the reply is no completion ({self._shown(error)})")
        # The lock is never released, so this is said once.
        if completion.system_fingerprint == "fp_ollama" and self._warning.acquire(blocking=False):
            print(_OLLAMA, file=sys.stderr)
        return _reply(completion, request.most_tokens)

    def _failure(self, error: urllib.error.HTTPError) -> Lost | Refused:
        said = self._shown(error.read(1 << 16).decode(errors="replace") or error.reason)
        reason = f"status {error.code}: {said}"
        if error.code in _BUSY:
            wait = error.headers.get("Retry-After", "")
            raise _NotStartedError(reason, float(wait) if wait.isdecimal() else 0)
        if error.code in _BAD_REQUEST:
            return Refused(reason)
        if error.code >= 500 or error.code in _FAILED:
            return Lost(reason)
        cure = f"set {KEY_VARIABLE} to its key"
        if error.code not in (401, 403):
            cure = "check --server and --model"
        raise BadInputError(f"{self._url}: {reason}; {cure}")

    def _shown(self, said: object) -> str:
        text = " ".join(str(said).split())
        return printable(text.replace(self._key, "[key]") if self._key else text, 300)


def _endpoint(url: str) -> str:
    # The address is shown in messages, so it is not echoed while it may hold a secret.
    if "@" in url or "?" in url:
        raise BadInputError(f"--server takes no password or query; put a key in {KEY_VARIABLE}")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isascii() and url.isprintable() and " " not in url):
        raise BadInputError(f"--server={printable(url)}: no address; write http://HOST:PORT/v1")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}/completions"


def _back_off(attempt: int, least_s: float = 0) -> None:
    # At random, so that the elements of an array do not come back together.
    wait_s = _FIRST_WAIT_S * 2 ** min(attempt, 10) * random.uniform(1, 1.5)
    time.sleep(min(_LONGEST_WAIT_S, max(least_s, wait_s)))


def _reply(completion: _Completion, most_tokens: int) -> Reply:
    """Counts the most tokens that any part of the completion shows."""
    (choice,) = completion.choices
    given = choice.logprobs or _Logprobs()
    logprobs = given.token_logprobs or [each.logprob for each in given.content or ()]
    tokens = max((completion.usage and completion.usage.completion_tokens) or 0, len(logprobs))
    finished = choice.finish_reason not in ("length", "abort", "error", None)
    if not finished or (choice.text and not tokens):
        tokens = max(tokens, most_tokens)
    known = [each for each in logprobs if each is not None]
    return Reply(choice.text, tokens, finished, fmean(known) if known else None)
