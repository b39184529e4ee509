"""The modelled KV cache against measured start-ups of vLLM, each judged by a fit without it."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from serving_advice_models import MODELS

from moorage.llm.advice import architecture, capacity, engine, gpus, memory, sharding
from moorage.llm.advice.memory import GIB, Overheads
from moorage.llm.advice.shapes import Model

# No fit starts from the shipped values, which have seen every row.
START = Overheads(8, 1, 1, 1, 0, 0, 0)


class StartUp(NamedTuple):
    name: str
    model: Model
    layout: sharding.Layout
    engine: engine.Engine
    gpu_bytes: int
    logged: dict[str, str]

    @property
    def family(self) -> str:
        """Such as `llama`, for every size, generation and quantisation of it."""
        return re.split("[^a-z]", self.name.lower().removeprefix("meta-"))[0]

    def replica(self, fitted: Overheads) -> capacity.Replica:
        return capacity.replica(self.model, self.layout, self.engine, self.gpu_bytes, fitted)


def read(path: Path) -> list[StartUp]:
    with path.open(newline="") as file:
        return [_start_up(row) for row in csv.DictReader(file)]


def _start_up(row: dict[str, str]) -> StartUp:
    name, gpu = row["model"].rpartition("/")[2], gpus.find(row["gpu"])
    quantization = None if row["quantization"] == "None" else row["quantization"]
    model = architecture.read(MODELS[name], quantization)
    flags = engine.Flags(
        int(row["max_model_len"]),
        float(row["gpu_memory_utilization"]),
        dtype=row["dtype"].removeprefix("torch."),
        kv_cache_dtype=row["kv_cache_dtype"],
    )
    layout = sharding.Layout(1, int(row["tp"]), int(row["pp"]))
    return StartUp(name, model, layout, engine.resolve(flags, model, gpu), gpu.memory_bytes, row)


def fit(rows: Sequence[StartUp]) -> Overheads:
    """To the logged activations, libraries and graphs. Weights and cache are never fitted."""
    columns = ("activation_memory_gib", "non_torch_forward_gib", "cuda_graph_actual_gib")
    logged = np.array([[float(row.logged[column]) for column in columns] for row in rows])
    # The log is the first stage's.
    firsts = [sharding.stages(row.model, row.layout)[0] for row in rows]

    def errors_gib(values: np.ndarray) -> np.ndarray:
        budgets = [
            memory.budget(row.model, first, row.layout.tp, row.engine, 0, Overheads(*values))
            for row, first in zip(rows, firsts, strict=True)
        ]
        modelled = [(each.activations, each.libraries, each.graphs) for each in budgets]
        return (np.array(modelled) / GIB - logged).ravel()

    return Overheads(*map(float, least_squares(errors_gib, START, method="lm", xtol=1e-4).x))


def errors(rows: Sequence[StartUp], group: Callable[[StartUp], str]) -> np.ndarray:
    """Relative: a line for each row, with that of its cache's bytes, its tokens and its weights."""
    fits = {
        name: fit([row for row in rows if group(row) != name]) for name in set(map(group, rows))
    }
    columns = ("kv_cache_memory_gib", "kv_cache_tokens", "weight_memory_gib")
    found = []
    for row in rows:
        replica = row.replica(fits[group(row)])
        tokens, _ = capacity.logged(replica.cache, row.layout.pp, row.engine)
        modelled = replica.budgets[0].cache / GIB, tokens, replica.budgets[0].weights / GIB
        found.append(np.divide(modelled, [float(row.logged[column]) for column in columns]) - 1)
    return np.abs(found)


def measure(path: Path) -> dict[str, object]:
    rows = read(path)
    by_model, by_family = errors(rows, lambda row: row.name), errors(rows, lambda row: row.family)
    return {
        "kv_error": float(by_model[:, 0].mean()),
        "kv_error_worst": float(by_model[:, 0].max()),
        "kv_error_worst_model": rows[by_model[:, 0].argmax()].name,
        "kv_error_without_family": float(by_family[:, 0].mean()),
        "kv_tokens_error": float(by_model[:, 1].mean()),
        "kv_tokens_error_worst": float(by_model[:, 1].max()),
        "weights_error": float(by_model[:, 2].mean()),
        "kv_rows": len(rows),
        "kv_models": len({row.name for row in rows}),
        "kv_fitted": fit(rows)._asdict(),
    }
