import gc
import os
from dataclasses import replace
from functools import cache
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


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """An engine collects garbage as it closes. Going through torch and transformers would take 0.5 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def triton_kernels(monkeypatch):
    """Triton's interpreter, or None where the kernels run on a GPU."""
    interpreter = import_with_triton("triton.runtime.interpreter")
    # The tensors are on the host already, and copying each back onto itself would touch all of its memory.
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    # It works out whether each integer operation overflows, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    patch_language_once_a_launch(interpreter, monkeypatch)
    if version("triton").startswith("3.6."):
        mend_loop_bounds(interpreter, monkeypatch)
    return None if torch.cuda.is_available() else interpreter


def patch_language_once_a_launch(interpreter, monkeypatch):
    """It would go through all of triton.language again at each call of a function inside a kernel."""
    patch_language, launch = cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def forget_and_launch(*arguments, **options):
        patch_language.cache_clear()
        launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", forget_and_launch)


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
