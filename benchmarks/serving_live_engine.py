"""One real vLLM engine for serving_live.py, which runs this on a Python that has vLLM.

Its argument is the engine's settings. A line of its input is a batch of requests, as pairs of
lengths, or null to go on with the last. It works for a turn, and prints the batch's figures so far.
"""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

# Below it are the model's special tokens.
FIRST_WORD = 100
TURN_S = 1.0


class EndAtLength(AdapterLogitsProcessor):
    """Has the model end each answer at its drawn length. No scheduler sees that length."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> Any:
        if not params.extra_args:
            return None
        length, end_token = params.extra_args["length"], params.extra_args["end_token"]

        def steer(output: list[int], logits: Any) -> Any:
            logits[end_token] = np.inf if len(output) + 1 >= length else -np.inf
            return logits

        return steer


def count_steps(llm: LLM) -> Counter[str]:
    """At the executor, so that every scheduler is counted alike and vLLM's own runs untouched."""
    executor, counts = llm.llm_engine.model_executor, Counter[str]()
    execute = executor.execute_model

    def counted(batch: Any, *args: Any, **options: Any) -> Any:
        counts["steps"] += bool(batch.total_num_scheduled_tokens)
        counts["computed_tokens"] += batch.total_num_scheduled_tokens
        counts["preemptions"] += len(batch.preempted_req_ids or ())
        return execute(batch, *args, **options)

    executor.execute_model = counted
    return counts


def serve(llm: LLM, lengths: list[list[int]], counts: Counter[str]) -> Iterator[dict[str, float]]:
    """Yields after each turn."""
    engine, tokenizer = llm.llm_engine, llm.get_tokenizer()
    # The same for every engine, and no two prompts share a prefix.
    generator = np.random.default_rng(np.ravel(lengths))
    for number, (prompt_tokens, output_tokens) in enumerate(lengths):
        words = generator.integers(FIRST_WORD, tokenizer.vocab_size, prompt_tokens).tolist()
        secret = {"length": output_tokens, "end_token": tokenizer.eos_token_id}
        # As an OpenAI client's, it names no limit.
        sampling = SamplingParams(temperature=0, max_tokens=None, extra_args=secret)
        sampling.output_kind = RequestOutputKind.FINAL_ONLY
        engine.add_request(str(number), {"prompt_token_ids": words}, sampling)
    counts.clear()
    seconds = cpu_s = 0.0
    while engine.has_unfinished_requests():
        yield {"seconds": seconds}
        began, began_cpu = time.perf_counter(), time.process_time()
        while engine.has_unfinished_requests() and time.perf_counter() < began + TURN_S:
            for answer in engine.step():
                if len(answer.outputs[0].token_ids) != lengths[int(answer.request_id)][1]:
                    raise SystemExit("an answer does not have its drawn length")
        seconds += time.perf_counter() - began
        cpu_s += time.process_time() - began_cpu
    if getattr(engine.engine_core.engine_core.scheduler, "_watch", True) is None:
        raise SystemExit("the scheduler stepped aside, so there is nothing to measure")
    # An answer's last token is never computed on.
    recomputed_tokens = counts["computed_tokens"] - (sum(map(sum, lengths)) - len(lengths))
    yield {"seconds": seconds, "cpu_s": cpu_s, **counts, "recomputed_tokens": recomputed_tokens}


def main() -> None:
    # vLLM and its libraries print too.
    figures = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    llm = LLM(**json.loads(sys.argv[1]), logits_processors=[EndAtLength])
    counts = count_steps(llm)
    for line in sys.stdin:
        if lengths := json.loads(line):
            turns = serve(llm, lengths, counts)
        print(json.dumps(next(turns)), file=figures)


if __name__ == "__main__":
    main()
