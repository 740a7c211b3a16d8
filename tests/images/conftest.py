import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """On busy cores, OpenMP's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
