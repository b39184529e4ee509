"""The shipped constants and the model, against the public measurements."""

import importlib

import pytest

from moorage.llm.advice import capacity, memory, roofline
from tests.support import ROOT, public_data


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda part: importlib.import_module(f"serving_advice_{part}")


@pytest.fixture
def start_ups(benchmark):
    return benchmark("memory").read(public_data("llm/vllm_h100_capacity.csv"))


def test_the_shipped_overheads_are_the_fit_on_all_start_ups(benchmark, start_ups):
    assert tuple(benchmark("memory").fit(start_ups)) == pytest.approx(memory.FITTED, rel=0.005)


def test_each_start_up_logged_about_the_modelled_tokens_and_concurrency(start_ups):
    for row in start_ups:
        modelled = capacity.logged(row.replica(memory.FITTED).cache, row.layout.pp, row.engine)
        logged = float(row.logged["kv_cache_tokens"]), float(row.logged["max_concurrency"])
        assert modelled == pytest.approx(logged, rel=0.02), row.name


def test_a_model_is_judged_by_a_fit_that_has_not_seen_it(benchmark, start_ups):
    rows = start_ups[:6]
    spoilt = rows[0]._replace(logged=rows[0].logged | {"non_torch_forward_gib": "20"})
    clean, changed = (
        benchmark("memory").errors([first, *rows[1:]], lambda row: row.name)[:, 0]
        for first in (rows[0], spoilt)
    )
    assert changed[0] == clean[0] and changed[3] > clean[3] + 0.1


def test_the_shipped_links_are_the_fit_on_the_all_reduces(benchmark):
    fitted = benchmark("winners").fit_links(public_data("llm/h100_dgx_all_reduce.csv"))
    assert tuple(roofline.ASSUMED._replace(**fitted)) == pytest.approx(roofline.ASSUMED, rel=0.005)


def test_each_published_winner_is_modelled_as_the_faster(benchmark):
    winners = benchmark("winners")
    for name, comparison in winners.PUBLISHED.items():
        asked = winners.question(comparison.config, roofline.ASSUMED)
        assert min(winners.ratios(asked, comparison, roofline.ASSUMED)) > 1, name
