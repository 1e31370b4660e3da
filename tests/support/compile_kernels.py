"""Compiles, with no GPU, every kernel just as the backend launches it. Prints a line of JSON for each.

python -m support.compile_kernels CAPABILITY DTYPE:HEAD_SIZE[:unpipelined] ...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.batch import Batch, buffer_length
from inferlab.engine.backends.cuda import backend as cuda
from inferlab.engine.backends.cuda.tiling import Card
from inferlab.engine.backends.plain import Norm
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.trie import DeviceTrie

GROUPS = range(1, 17)
VOCAB_SIZE = 151_936


def compile_in_place_of_launching(capability):
    """Gives the list that the compiled kernels will be added to."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    cuda.card_of = lambda device: Card(capability // 10, processors=132)
    run, kernels = triton.JITFunction.run, []
    triton.JITFunction.run = lambda self, *arguments, warmup, **options: kernels.append(
        run(self, *arguments, warmup=True, **options)
    )
    return kernels


def launch_all(kind, shape, dtype):
    backend = kind(shape, torch.device("cpu"), dtype)

    def values(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype)

    batch = Batch.view(values(buffer_length(16, 4), dtype=torch.int32), 16, values(4, 64, dtype=torch.int32))
    cache = values(2, shape.kv_heads, 64, shape.head_dim)
    norms = values(2, shape.head_dim).float() if shape.head_dim > 64 else None
    hidden = values(16, shape.hidden_size)
    backend.add_norm(hidden, hidden, Norm(hidden[0].float()))
    backend.activate(values(16, 2 * 6144), Activation.GATED_SILU)
    qkv = values(16, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    queries = backend.rotate_and_store(qkv, norms, values(64, shape.head_dim).float(), cache, batch)
    backend.attend(queries, cache, batch)
    backend.attend(queries, cache, replace(batch, prompt_tiles=True))
    if (shape.head_dim, shape.group) == (64, 1):
        launch_for_encoder_decoders(backend, batch, cache, queries)
    found = backend.candidates(values(2, VOCAB_SIZE), values(2).long(), 4)
    backend.select_beams(found, values(2).float(), values(1, 6).long(), values(1).long(), 2)
    backend.inherit_trails(batch.trails, values(2).long(), values(2).long(), values(1).long())
    backend.draw(values(2, VOCAB_SIZE), values(2).double(), values(1).long())
    trie = DeviceTrie(*(values(4).int() for _ in range(3)), values(4).short())
    where = trie, values(2).int(), values(2, 4).long()
    backend.continuations(values(2, VOCAB_SIZE), values(2).float(), *where, 3, 4)


def launch_for_encoder_decoders(backend, batch, cache, queries):
    """A layer norm, keys with no rotation, and attention with T5's bias."""
    hidden = queries.new_empty(16, backend.sizes.hidden_size)
    backend.add_norm(hidden, hidden, Norm(hidden[0].float(), hidden[1].float()))
    backend.rotate_and_store(queries.new_empty(16, 2 * backend.sizes.key_size), None, None, cache, batch)
    for tiles in (batch, replace(batch, prompt_tiles=True)):
        backend.attend(queries, cache, tiles, torch.empty(backend.sizes.heads, 257))


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),  # for each thread
        "shared_bytes": kernel.metadata.shared,
        "loads_ahead": "cp.async" in kernel.asm["ptx"],
        "copies_in_flight": copies_in_flight(kernel.asm["ttgir"]),
    }


def copies_in_flight(code):
    """For each innermost loop with a matrix product: the copies still under way once its block has come."""
    loops = [part.partition("scf.yield")[0] for part in code.split("scf.for")[1:]]
    return [
        min(map(int, re.findall(r"async_wait .*num = (\d+)", loop)), default=0)
        for loop in loops
        if re.search(r"tt\.dot|warp_group_dot |gen5_mma", loop)
    ]


def main(capability, *settings):
    kernels, seen = compile_in_place_of_launching(int(capability)), set()
    for setting in settings:
        dtype, head_dim, *unpipelined = setting.split(":")
        kind = cuda.UnpipelinedBackend if unpipelined else cuda.CudaBackend
        for group in GROUPS:
            # Otherwise Qwen3-1.7B. Models with smaller heads have no norms on them.
            heads = {"heads": 8 * group, "kv_heads": 8, "head_dim": int(head_dim)}
            shape = Sizes(hidden_size=2048, **heads, norm_eps=1e-6)
            launch_all(kind, shape, getattr(torch, dtype))
            for kernel in kernels:
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    print(json.dumps({"setting": setting, "group": group, **resources(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
