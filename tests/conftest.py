import multiprocessing

import pytest
import torch
from hypothesis.internal.conjecture import providers
from simulated_cuda import simulate


def pytest_configure(config):
    # Most tests give their workers closures, which need a fork. Python 3.14 has another default.
    multiprocessing.set_start_method("fork", force=True)
    config.addinivalue_line("markers", "cuda(devices): runs on real GPUs, or else simulated ones")


@pytest.fixture(autouse=True)
def gpu(request):
    """The simulation's records, in a test that needs CUDA on a machine without it."""
    mark = request.node.get_closest_marker("cuda")
    if mark and not torch.cuda.is_available():
        with simulate() as machine:
            yield machine
        return
    if mark and mark.kwargs["devices"] is None:
        pytest.skip("reads the simulated device's records, and this machine has a real one")
    if mark and mark.kwargs["devices"] > torch.cuda.device_count():
        pytest.skip("needs more GPUs than this machine has")
    yield None


@pytest.fixture(autouse=True, scope="session")
def a_cache_folder_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def the_same_examples_in_every_run():
    """Hypothesis also draws from the constants of whichever local modules have been imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread_for_pixels(request):
    """On busy cores, OpenMP's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(
        1 if request.path.parent.name in ("cache", "images", "video") else threads
    )
    yield
    torch.set_num_threads(threads)
