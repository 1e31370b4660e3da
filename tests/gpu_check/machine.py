"""The stage that describes the machine, and fails if the kernels cannot be built on it."""

import os
import platform
import sys

import torch
import transformers
import triton

from gpu_check.findings import save
from gpu_check.wheels import lacking
from inferlab.engine.backends.toolchain import missing_tools


def main(device):
    versions = {module.__name__: str(module.__version__) for module in (torch, triton, transformers)}
    save(python=platform.python_version(), **versions, cores=os.cpu_count(), lacking=lacking())
    if device == "cuda":
        card = torch.cuda.get_device_properties()
        save(
            card=card.name,
            capability=f"{card.major}.{card.minor}",
            processors=card.multi_processor_count,
            free_gib=round(torch.cuda.mem_get_info()[0] / 2**30, 1),
            ptxas=triton.knobs.nvidia.ptxas.version,
        )
    return missing_tools()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
