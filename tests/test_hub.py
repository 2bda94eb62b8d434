"""Whole runs whose models and data are on a Hub that counts their requests, and that can fail."""

import json
import shutil
from collections import Counter

import pytest
from transformers import AutoModelForSequenceClassification

from support import tiny
from support.engines import QUICK
from support.hub import Hub

pytestmark = pytest.mark.ranks

POLICY = ["model.path=us/policy", "train.steps=1"]
EVERYTHING = [*POLICY, "data.train=us/rows", "algorithm=ppo", "algorithm.critic.path=us/critic"]
EVERYTHING += ["algorithm.reference.path=us/reference", "reward=model", "reward.model.path=us/scorer"]
TWO_RANKS = ["cluster.processes=2", "strategy=ddp"]
# The second rank and its engine are as on another node.
OWN_CACHE = """
import os
from huggingface_hub import constants
from rlhf.cluster import launch

def be_rank(rank, *rest, be=launch._rank_main):
    if rank:
        constants.HF_HUB_CACHE += "-of-rank-1"
        constants.HF_ASSETS_CACHE += "-of-rank-1"
    be(rank, *rest)

launch._rank_main = be_rank
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Hub(tmp_path_factory.mktemp("home"))
    yield server
    server.stop()


@pytest.fixture
def hub(server, runner, model_folder):
    """The policy's weights are in shards, and the others' in one file."""
    server.reset()
    tiny.network("llama").save_pretrained(runner.path / "policy", max_shard_size="40KB")
    config = tiny.network("llama", id2label={0: "score"}).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(runner.path / "scorer")
    for name in ("policy", "scorer"):
        tiny.tokenizer().save_pretrained(runner.path / name)
        server.push(f"us/{name}", runner.path / name)
    for name in ("us/reference", "us/critic"):
        server.push(name, model_folder)
    (runner.path / "rows").mkdir()
    shutil.copy(runner.data, runner.path / "rows/train.jsonl")
    server.push("us/rows", runner.path / "rows")

    def train(*overrides, name="run", before="", status=0):
        assert server.run(runner.arguments(*overrides, name=name), runner.path, QUICK + before) == status, server.err
        return runner.folder(name)

    server.train = train
    return server


def questions(*names):
    return Counter(f"GET /api/{'datasets' if name == 'rows' else 'models'}/us/{name}/revision/main" for name in names)


def weights_fetched(hub):
    return [request for request in hub.requests if request.endswith((".safetensors", ".bin"))]


@pytest.mark.parametrize(
    "placement", [[], [*TWO_RANKS, "generator.placement=own"]], ids=["one rank", "two, and engines"]
)
def test_each_repository_is_asked_about_once_and_a_rate_limit_leads_to_the_cache(hub, placement):
    once = questions("policy", "reference", "critic", "scorer", "rows")
    cold = hub.train(*EVERYTHING, *placement, name="cold")
    assert max(Counter(request for request in hub.requests if "datasets" not in request).values()) == 1
    hub.train(*EVERYTHING, *placement, name="warm")
    assert Counter(hub.requests) == once
    assert "Hub" not in hub.err
    hub.fault = lambda _: 429
    hub.train(*EVERYTHING, *placement, name="limited").assert_same_run(cold)
    assert Counter(hub.requests) == once
    assert hub.err.count("Warning: The Hub failed (HTTP 429)") == hub.err.count("Hub") == 1


def test_other_failures_lead_to_the_cache_too(hub):
    given = [*POLICY, "data.train=us/rows"]
    cold = hub.train(*given)
    for fault in (503, "hang up", 401):
        hub.fault = lambda _, fault=fault: fault
        hub.train(*given, name=f"after {fault}").assert_same_run(cold)
        assert hub.err.count("Warning: The Hub failed") == 1


def test_a_cache_that_transformers_filled_is_enough_offline_or_under_a_rate_limit(hub):
    fill = "import transformers as t; t.AutoTokenizer.from_pretrained('us/policy')"
    hub.train("train.steps=1", name="local", before=f"{fill}; t.AutoModelForCausalLM.from_pretrained('us/policy')")
    hub.fault = lambda _: 429
    limited = hub.train(*POLICY, name="limited")
    offline = "import huggingface_hub.constants; huggingface_hub.constants.HF_HUB_OFFLINE = True"
    hub.train(*POLICY, name="offline", before=offline).assert_same_run(limited)
    assert hub.requests == []
    assert "Warning" not in hub.err


@pytest.mark.parametrize("given", [POLICY, [*POLICY, *TWO_RANKS], ["data.train=us/rows"]])
def test_a_rate_limit_with_nothing_cached_is_named(hub, given):
    hub.fault = lambda _: 429
    hub.train(*given, status=1)
    assert hub.err.count("Try again later") == 1
    assert all(part in hub.err.partition("Error: ")[2] for part in ("us/", "HTTP 429"))
    assert len(hub.requests) <= 8  # one round of the client's retries, not one for each rank


def test_a_passing_rate_limit_is_waited_out_when_nothing_is_cached(hub):
    hub.fault = lambda _: 429 if len(hub.requests) < 3 else None
    hub.train(*POLICY, "dry_run=true")


def test_no_weights_are_fetched_for_a_dry_run_or_a_run_that_will_not_fit(hub):
    hub.train(*EVERYTHING, "dry_run=true")
    assert not weights_fetched(hub)
    hub.train(*EVERYTHING, "memory.gigabytes=0.1", status=1)
    assert "won't fit" in hub.err
    assert not weights_fetched(hub)
    hub.fault = lambda _: 429
    hub.train(*EVERYTHING, status=1)
    assert "Can't download us/scorer from the Hub (HTTP 429)" in hub.err


def test_ranks_with_caches_of_their_own_keep_to_one_commit_though_the_branch_moves(hub, runner):
    (first,) = hub.commits["us/policy"]

    def push_once_asked(_):
        if sum("us/policy" in request for request in hub.requests) == 2:
            hub.push("us/policy", tiny.save("llama", runner.path / "newer", seed=1))

    hub.fault = push_once_asked
    hub.train(*POLICY, *TWO_RANKS, "data.train=us/rows", "generator.placement=own", before=OWN_CACHE)
    assert len(hub.commits["us/policy"]) == 2
    assert [path.name for path in hub.cache.glob("hub*/models--us--policy/snapshots/*")] == [first, first]


def test_a_new_commit_is_taken_unless_its_files_are_refused(hub, runner):
    given = [*POLICY, "data.train=us/rows"]
    old = hub.train(*given)
    hub.push("us/policy", tiny.save("llama", runner.path / "newer", seed=1))
    (runner.path / "rows/train.jsonl").write_text(runner.data.read_text().replace("Count", "Go"))
    hub.push("us/rows", runner.path / "rows")
    hub.fault = lambda path: 429 if "/resolve/" in path else None
    hub.train(*given, name="refused").assert_same_run(old)
    assert hub.err.count("Warning: The Hub failed") == 1
    hub.fault = lambda _: None
    local = runner.train(
        "train.steps=1", f"model.path={runner.path}/newer", "data.train=rows/train.jsonl", name="local"
    )
    assert [s["completion_ids"] for s in hub.train(*given, name="new").samples()] == [
        s["completion_ids"] for s in local.samples()
    ]


def test_an_adapter_names_its_base_by_its_hub_name_and_both_load_from_the_cache(hub, runner):
    pytest.importorskip("peft")
    adapter = hub.train(*POLICY, "model.lora.rank=2").path / "adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("us/policy", None)
    hub.push("us/adapter", adapter)
    cold = hub.train("model.path=us/adapter", "train.steps=1", name="cold")
    hub.fault = lambda _: 429
    hub.train("model.path=us/adapter", "train.steps=1", name="limited").assert_same_run(cold)
    assert Counter(hub.requests) == questions("adapter", "policy")


def test_a_wrong_name_or_revision_is_explained_and_a_mirror_of_files_alone_works(hub):
    hub.train("model.path=us/lost", status=1)
    assert "model.path: can't load the configuration of us/lost" in hub.err
    hub.train(*POLICY, "model.revision=v9", status=1)
    assert "v9 is not a valid git identifier" in hub.err
    hub.fault = lambda path: 404 if path.startswith("/api/") else None
    hub.train("model.path=us/reference", "train.steps=1")


def test_a_tokenizers_other_templates_are_kept(hub, runner):
    tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "tools"}).save_pretrained(runner.path / "policy")
    hub.push("us/policy", runner.path / "policy")
    assert (hub.train(*POLICY).path / "model/additional_chat_templates/tool_use.jinja").read_text() == "tools"


@pytest.mark.vllm
def test_vllm_engines_ask_nothing(hub, runner):
    pytest.importorskip("vllm")
    hub.push("us/policy", tiny.save("llama", runner.path / "wide", hidden_size=128, intermediate_size=128))
    given = ["model.path=us/policy", "algorithm=generate", "generator=vllm"]
    hub.train(*given, before="handles.START_METHOD = 'spawn'")
    assert [request for request in hub.requests if "/resolve/" not in request] == [*questions("policy")]
    assert max(Counter(hub.requests).values()) == 1
