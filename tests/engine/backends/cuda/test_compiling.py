"""Every kernel compiles for every card that we claim, for groups of 1 to 16 heads, and fits it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.needing_triton import import_with_triton

triton = pytest.importorskip("triton")
cuda = import_with_triton("inferlab.engine.backends.cuda.backend")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for a block, by compute capability
# Number types and head sizes. Beyond the usual size, each is tried on two cards, to save time.
USUAL = ["bfloat16:128", "float16:128"]
FURTHER = {
    80: ["float16:256"],
    86: ["bfloat16:64"],
    89: ["float32:128"],
    90: ["float32:128", "bfloat16:128:unpipelined"],
    100: ["float16:64"],
    120: ["bfloat16:256"],
}
MOST_SPILLED_BYTES = {"bfloat16": 0, "float16": 0, "float32": 64}


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_kernels", str(capability), *USUAL, *FURTHER[capability]]
    return subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(SHARED_KIB, pool.map(compile_for, SHARED_KIB), strict=True))


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_the_cards_registers_and_shared_memory(compiled, capability):
    assert compiled[capability].returncode == 0, compiled[capability].stderr
    kernels = [json.loads(line) for line in compiled[capability].stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == {
        name
        for module in (cuda.rows, cuda.attention, cuda.drawing, cuda.selection)
        for name, value in vars(module).items()
        if isinstance(value, triton.KernelInterface) and not name.startswith("_")
    }
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 1024 * SHARED_KIB[capability], kernel
        assert kernel["spilled_bytes"] <= MOST_SPILLED_BYTES[kernel["setting"].partition(":")[0]], kernel


def test_on_hopper_the_next_blocks_keys_and_values_are_on_their_way_during_each_product(compiled):
    kernels = [json.loads(line) for line in compiled[90].stdout.splitlines()]
    # One loop is over pages, and one over trails.
    attends = [one for one in kernels if one["kernel"] == "attend" and "unpipelined" not in one["setting"]]
    assert {tuple(kernel["copies_in_flight"]) for kernel in attends} == {(2, 2)}


def test_the_unpipelined_backend_compiles_to_kernels_that_load_nothing_ahead(compiled):
    kernels = [json.loads(line) for line in compiled[90].stdout.splitlines()]
    # Only attention is compiled anew for it, once for each size of tile. It shares the other kernels.
    own = [(one["kernel"], one["loads_ahead"]) for one in kernels if "unpipelined" in one["setting"]]
    assert own == [("attend", False)] * 2
    assert {kernel["kernel"] for kernel in kernels if kernel["loads_ahead"]} == {"attend"}
