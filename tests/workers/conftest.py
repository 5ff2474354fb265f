import pytest
import torch

from tests.workers import tiny
from tests.workers.rig import pair


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    # On a busy machine, threads that wait for each other are far slower than one.
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def workers(qwen, store):
    return pair(qwen, store, limit_mm_per_prompt={"image": 3})
