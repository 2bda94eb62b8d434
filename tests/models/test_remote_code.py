"""Models that come with Python code of their own."""

import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from rlhf.generators.base import EnginePlan
from rlhf.models.pretrained import Pretrained
from support import tiny
from support.engines import QUICK
from support.hub import Hub
from support.model_files import config, edit_config, tensors, write_tensors
from support.settings import job

TRUST = "model.trust_remote_code=true"
CODE = {
    "configuration_own.py": """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
""",
    "modeling_own.py": """
from torch import nn
from transformers import LlamaPreTrainedModel, LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel
from .configuration_own import OwnConfig

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

class OwnForSequenceClassification(LlamaForSequenceClassification):
    config_class = OwnConfig

    def __init__(self, config):
        LlamaPreTrainedModel.__init__(self, config)
        self.model, self.score = LlamaModel(config), nn.Linear(config.hidden_size, 1, bias=False)
        self.post_init()
""",
}
PRIVATE_MODULES = """
import os, transformers.dynamic_module_utils
transformers.dynamic_module_utils.HF_MODULES_CACHE = os.path.abspath("modules")
"""
AUTO_MAP = {
    "AutoConfig": "configuration_own.OwnConfig",
    "AutoModelForCausalLM": "modeling_own.OwnForCausalLM",
    "AutoModelForSequenceClassification": "modeling_own.OwnForSequenceClassification",
}

pytestmark = pytest.mark.ranks  # trusted code runs only in processes of its own, since it registers its classes


@pytest.fixture
def own(runner, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(runner.path / "modules"))
    folder = tiny.save("llama", runner.path / "own")
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=AUTO_MAP)
    for name, text in CODE.items():
        (folder / name).write_text(text)
    return folder


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["model.path={}"], "model"),
        (["algorithm.kl.coef=0.1", "algorithm.reference.path={}"], "model"),
        (["reward=model", "reward.model.path={}", TRUST], "reward.model"),
    ],
)
def test_without_trust_the_error_names_the_key_and_no_code_runs(runner, own, settings, key):
    (own / "configuration_own.py").write_text(f"open({str(runner.path / 'ran')!r}, 'w')")
    assert f"set {key}.trust_remote_code=true" in runner.error(*(each.format(own) for each in settings))
    assert not (runner.path / "ran").exists()


def test_trust_reaches_every_model_of_a_run_and_its_export(runner, own):
    scorer = shutil.copytree(own, runner.path / "scorer")
    write_tensors(scorer, tensors(own) | {"score.weight": tensors(own)["model.embed_tokens.weight"][:1]})
    edit_config(scorer, architectures=["OwnForSequenceClassification"], id2label={"0": "score"})
    reward = ["reward=model", f"reward.model.path={scorer}", "reward.model.trust_remote_code=true"]
    settings = ["algorithm=ppo", "algorithm.kl.coef=0.1", "strategy=fsdp", "cluster.processes=2", *reward]
    run = runner.launch(*settings, f"model.path={own}", TRUST, before=PRIVATE_MODULES)
    moved = shutil.move(own, runner.path / "moved")
    python("-m", "rlhf.export", run.path / "checkpoints/step-2", alone := runner.path / "alone")
    for folder in (run.path / "model", alone):
        assert config(folder) == config(moved)
        assert {name: (folder / name).read_text() for name in CODE} == CODE
        assert tensors(folder).keys() == tensors(moved).keys()
    load = "from transformers import AutoModelForCausalLM; "
    load += f"print(type(AutoModelForCausalLM.from_pretrained({str(alone)!r}, trust_remote_code=True)))"
    assert b"OwnForCausalLM" in python("-c", load)


def test_code_comes_from_the_hub_and_lora_exports_it(runner, own):
    hub = Hub(runner.path / "home")
    try:
        hub.push("us/own", own)
        arguments = runner.arguments("algorithm=sft", "model.path=us/own", "model.lora.rank=2", TRUST)
        assert hub.run(arguments, runner.path, QUICK + PRIVATE_MODULES) == 0, hub.err
    finally:
        hub.stop()
    assert {name: (runner.path / "run/model" / name).read_text() for name in CODE} == CODE


def test_a_model_placed_apart_can_be_sent_to_a_process_that_has_not_run_its_code(own):
    make = "import pickle, sys; from rlhf.models.pretrained import Pretrained; "
    settings = pickle.dumps(job(f"model.path={own}", TRUST).model)
    sent = python(
        "-c", make + "pickle.dump(Pretrained(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)", input=settings
    )
    assert (
        python("-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).config.model_type)", input=sent)
        == b"own\n"
    )


@pytest.mark.parametrize("is_trusted", [False, True])
def test_vllm_is_told(model_folder, is_trusted):
    settings = job("generator=vllm", f"model.path={model_folder}", f"model.trust_remote_code={is_trusted}")
    plan = EnginePlan(0, torch.float32, False, 0.5, True, "")
    assert settings.generator.engine_arguments(plan, Pretrained(settings.model))["trust_remote_code"] is is_trusted
