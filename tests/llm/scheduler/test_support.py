import logging
import sys

import pytest

import moorage.llm
from moorage.errors import MoorageError
from moorage.llm.scheduler.support import log

pytestmark = pytest.mark.xdist_group("vllm")


def test_without_vllm_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(MoorageError, match="pip install vllm"):
        _ = moorage.llm.Scheduler


def test_an_old_vllm_is_named(vllm, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.9.2+cu126")
    with pytest.raises(MoorageError, match=r"vLLM 0.9.2\+cu126 is not supported.* 0.28 to 0.36"):
        _ = moorage.llm.Scheduler


def test_a_vllm_without_a_hook_is_named_with_the_hook(vllm, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "1.2.0")
    monkeypatch.delattr("vllm.v1.core.sched.scheduler.Scheduler._preempt_request")
    with pytest.raises(MoorageError, match=r"vLLM 1.2.0 is not supported.* no _preempt_request"):
        _ = moorage.llm.Scheduler


@pytest.mark.parametrize(("version", "warnings"), [("0.36.1", 0), ("0.99.0", 1), ("0.1.dev7", 1)])
def test_an_untried_vllm_is_named_and_goes_on(vllm, monkeypatch, caplog, version, warnings):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)

    assert moorage.llm.Scheduler.__name__ == "Scheduler"
    said = [text for _, level, text in caplog.record_tuples if level == logging.WARNING]
    assert [f"vLLM {version} is not supported yet" in text for text in said] == [True] * warnings
