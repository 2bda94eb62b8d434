import gc
import os
import signal

# Before any Hugging Face library is imported: tests use no network.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
ON_GPU = os.environ.get("RLHF_TEST_GPU") == "1"
if not ON_GPU:
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")

import pytest

pytest.register_assert_rewrite("support")

from hypothesis import settings

from support import tiny
from support.interpreter import prepare_for_liger
from support.runs import Runner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != ON_GPU:
        pytest.skip("RLHF_TEST_GPU=1 runs the tests marked gpu, and no others")
    looking_far = "vllm", "ray", "slurm", "monitoring", "openenv", "verifiers", "verifiers_classic"
    if any(map(item.get_closest_marker, looking_far)) and "RLHF_TEST_ISOLATED" not in os.environ:
        pytest.skip("these look past loopback unless they run under tests/support/isolated")
    if item.get_closest_marker("kernels"):
        prepare_for_liger()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which needn't walk the libraries


@pytest.fixture(scope="module", autouse=True)
def _still_frozen():
    if not gc.get_freeze_count():  # preparing data on several processes ends by unfreezing everything
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RLHF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def runner(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = Runner(model_folder, tmp_path, capsys)
    yield runner
    for launch in runner.launches:
        launch.kill()
