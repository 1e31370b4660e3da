"""Compiles, with no GPU, every kernel just as the backend launches it. Prints each kernel's name.

python -m support.compile_kernels 90
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from inferlab.engine.backends.cuda.backend import CudaBackend
from inferlab.engine.batch import Batch, buffer_length
from inferlab.engine.model.shape import Shape

QWEN3 = Shape(1, 2048, 6144, 16, 8, 128, 151_936, 64, 1e-6, head_norms=True)
SMOLLM = Shape(1, 576, 1536, 9, 3, 64, 49_152, 64, 1e-5)
SHARED_MEMORY_BYTES = 99 * 1024  # the least that a GPU of sm_80 or later gives a block


def compile_in_place_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES
        print(kernel.name)

    triton.JITFunction.run = compile_only


def launch_all(shape):
    backend = CudaBackend(shape, torch.device("cpu"), torch.bfloat16)

    def values(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype)

    batch = Batch.view(values(buffer_length(16, 4), dtype=torch.int32), 16, values(4, 64, dtype=torch.int32))
    cache = values(2, shape.kv_heads, 64, shape.head_dim)
    norms = values(2, shape.head_dim).float() if shape.head_norms else None
    backend.add_norm(values(16, shape.width), values(16, shape.width), values(shape.width).float())
    backend.gate(values(16, 2 * shape.feed_forward))
    qkv = values(16, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    queries = backend.rotate_and_store(qkv, norms, values(64, shape.head_dim).float(), cache, batch)
    backend.attend(queries, cache, batch)
    found = backend.candidates(values(2, shape.vocab_size), values(2).long(), 4)
    backend.pick_beams(found, values(2).float(), values(1, 6).long(), values(1).long(), 2)


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]))
    launch_all(QWEN3)
    launch_all(SMOLLM)
