import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("FEDPRIV_FEATURE_CACHE", "off")

import fedpriv.runtimes  # noqa: F401  # switches telemetry off before any test imports Flower or Ray


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers finish together."""
    longest = ("test_end_to_end.py", "test_agreement.py", "test_docs.py", "test_cluster.py")
    items.sort(key=lambda item: longest.index(item.path.name) if item.path.name in longest else len(longest))
