"""What would let a model start, when no layout does. Each remedy has been tried on the model."""

from moorage.llm.advice import quantisation, ranking, sharding
from moorage.llm.advice.fields import Fields
from moorage.llm.advice.gpus import GPUS
from moorage.llm.advice.ranking import Question, Rejected

_MOST_GPUS = 256
# A shorter context is no use to anybody.
_LEAST_TOKENS = 256
_HIGH_UTILIZATION = 0.95


def remedies(question: Question, rejected: list[Rejected]) -> list[str]:
    """Flags, of which any one entry is enough."""
    model, engine = question.model, question.engine
    changes = {
        "--kv-cache-dtype fp8": question._replace(engine=engine._replace(cache_dtype_bytes=1)),
        f"--gpu-memory-utilization {_HIGH_UTILIZATION}": question._replace(
            engine=engine._replace(utilization=max(engine.utilization, _HIGH_UTILIZATION))
        ),
    }
    if not model.quantisation:
        halved = quantisation.applied(model, Fields({}), "fp8")
        changes["--quantization fp8"] = question._replace(model=halved)
    found = [flags for flags, changed in changes.items() if _starts(changed)]
    if (longest := _longest(rejected)) >= _LEAST_TOKENS:
        found.insert(0, f"--max-model-len {longest}")
    elif "--quantization fp8" in changes.keys() - found:
        tried = _tried(changes["--quantization fp8"])
        if (longest := _longest([each for each in tried if each])) >= _LEAST_TOKENS:
            found.append(f"--quantization fp8 --max-model-len {longest}")
    # Counts that fill a node, or an even part of one, are the ones that clusters grant.
    per_node = question.gpus_per_node
    counts = (n for n in range(1, _MOST_GPUS + 1) if per_node % n == 0 or n % per_node == 0)
    if gpus := next((n for n in counts if _starts(question._replace(gpus=n))), None):
        found.append(f"--gpus {gpus}")
    elif needs := model.quantisation:
        found += [
            f"--gpu {gpu.name}"
            for gpu in GPUS[:1]
            if question.gpu.capability < needs.capability and _starts(question._replace(gpu=gpu))
        ]
    return found


def _tried(question: Question) -> list[Rejected | None]:
    verdicts = (ranking.start(question, layout) for layout in sharding.layouts(question.gpus))
    return [verdict if isinstance(verdict, Rejected) else None for verdict in verdicts]


def _starts(question: Question) -> bool:
    return None in _tried(question)


def _longest(rejected: list[Rejected]) -> int:
    """Rounded down, with a tenth to spare for the model's own error."""
    tokens = int(0.9 * max(each.longest_tokens for each in rejected))
    return tokens - tokens % (1024 if tokens >= 1024 else _LEAST_TOKENS)
