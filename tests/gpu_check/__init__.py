"""Tests and times the engine on a GPU, or rehearses that on a CPU. `python -m gpu_check --help` says how."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
