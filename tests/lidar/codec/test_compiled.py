import os
import subprocess
import sys

import pytest

from tests.support import ROOT

KERNEL = """
from moorage.lidar.codec.compiled import kernel

@kernel
def double(value):
    return 2 * value

print(double(21))
"""


def start(*words, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output(*words, **environment):
    return start(*words, **environment).communicate()[0]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(KERNEL)
    return tmp_path / "script.py"


def test_kernel_runs_where_no_cache_can_be_written(script, tmp_path):
    # A file where a folder should be stops root too.
    blocked = tmp_path / "__pycache__"
    blocked.touch()
    assert output(script, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR=blocked) == "42\n"
    assert not list(tmp_path.rglob("*.nbi"))


def test_an_upgrade_of_another_file_is_not_served_from_the_cache(script, tmp_path):
    script.write_text("from other import FACTOR" + KERNEL.replace("2 * value", "FACTOR * value"))
    for factor in (2, 10):
        (tmp_path / "other.py").write_text(f"FACTOR = {factor}")
        assert output(script, NUMBA_CACHE_DIR=tmp_path / "cache") == f"{21 * factor}\n"
    assert list(tmp_path.rglob("*.nbi"))


def test_missing_numba_names_the_extra():
    code = "import sys; sys.modules['numba'] = None; "
    code += "from moorage.lidar import codec; codec.decode(b'')"
    assert "pip install 'moorage[lidar]'" in output("-c", code)


def test_numba_switched_off_is_named(script):
    assert "unset NUMBA_DISABLE_JIT" in output(script, NUMBA_DISABLE_JIT=1)


@pytest.mark.thorough
def test_ranks_that_start_together_share_a_cache_and_survive_its_damage(script, tmp_path):
    cache = tmp_path / "cache"
    ranks = [start(script, NUMBA_CACHE_DIR=cache) for _ in range(6)]
    assert [rank.communicate()[0] for rank in ranks] == ["42\n"] * 6
    assert "data loaded" in output(script, NUMBA_CACHE_DIR=cache, NUMBA_DEBUG_CACHE=1)
    for path in cache.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert output(script, NUMBA_CACHE_DIR=cache) == "42\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "setting",
    [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_OPT": 0, "NUMBA_BOUNDSCHECK": 1}],
    ids=["plain-processor", "unoptimised-and-checked"],
)
def test_other_machine_code_decodes_the_same_bits(setting, tmp_path):
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/lidar/codec/test_format.py"
    run = start(*words, NUMBA_CACHE_DIR=tmp_path, **setting)
    text = run.communicate()[0]
    assert run.returncode == 0, text
