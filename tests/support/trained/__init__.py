"""A tiny trained `qwen35` model with MTP, DFlash and DFlash2 drafters: an oracle that shares no code with the engine.

A random drafter is never accepted, so only a trained one exercises what follows an acceptance.
"""

import pytest

from .llama_server import llama_cpp_acceptance

__all__ = ["llama_cpp_acceptance", "trained"]


def pytest_collection_modifyitems(items):
    """One worker trains the models in the first file that needs them. The other's files must not wait for that."""
    _, *later = dict.fromkeys(item.path for item in items if "trained" in item.fixturenames) or [None]
    items.sort(key=lambda item: item.path in later)


@pytest.fixture(scope="session")
def trained():
    """An `oracle.Trained`. The first use on a machine trains the models."""
    from .cache import trained_folder  # these import torch, which most test runs never need
    from .oracle import Trained

    return Trained(trained_folder())
