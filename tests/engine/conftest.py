import os
from importlib.metadata import version

import pytest
import torch

from support.core import Reference
from support.models import write_hybrid_model, write_model
from support.needing_triton import import_with_triton

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def triton_kernels(monkeypatch):
    """Triton's interpreter, or None where the kernels run on a GPU."""
    interpreter = import_with_triton("triton.runtime.interpreter")
    # The tensors are on the host already, and copying each back onto itself would touch all of its memory.
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    if version("triton").startswith("3.6."):
        mend_loop_bounds(interpreter, monkeypatch)
    return None if torch.cuda.is_available() else interpreter


def mend_loop_bounds(interpreter, monkeypatch):
    """This interpreter calls int() on an array of one element, which newer versions of NumPy refuse."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_and_mend)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Qwen3, whose head norms the kernels fuse too."""
    return write_model(tmp_path_factory.mktemp("tiny-qwen3"), "qwen3")


@pytest.fixture(scope="session")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A tiny Qwen3.5."""
    return write_hybrid_model(tmp_path_factory.mktemp("tiny-qwen3.5"))
