import os
import sys
from unittest import mock

import pytest

from tests.support import ROOT, require

VLLM = ROOT / ".venv" / f"vllm-{os.environ.get('MOORAGE_TEST_VLLM', '0.32.0')}"


@pytest.fixture
def vllm():
    """The makers' own, from scripts/setup-vllm. Put its tests in the xdist group `vllm`."""
    from moorage.llm.replay.loading import load_vllm

    require((VLLM / "cksum").exists(), "vLLM's scheduler: run scripts/setup-vllm")
    (packages,) = VLLM.glob("lib/*/site-packages")
    # It sets variables that other tests' processes must not get.
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [str(packages), *sys.path]):
        load_vllm()
        yield sys.modules["vllm"]
