"""Imports vLLM for a replay, which needs no GPU and must reach no network."""

import logging
import os

from moorage.llm.scheduler.support import log, require_vllm


def load_vllm() -> None:
    """Call it before importing the modules that import vLLM."""
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        # Some releases look for a GPU all the same, and refuse to find two platforms.
        CUDA_VISIBLE_DEVICES="",
        # It would else open a socket towards a public address, to learn its own.
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_PLUGINS="",
        # Its default is standard output.
        VLLM_LOGGING_STREAM="ext://sys.stderr",
    )
    # It warns of much that concerns only a model. Not all releases heed the variable.
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    logging.getLogger("vllm").setLevel(logging.ERROR)
    # Kernels that fail to load are errors there, and no matter here.
    for name in "vllm.model_executor", "torch._library.triton":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    log.setLevel(logging.WARNING)
    require_vllm()
