"""Real vLLM on CPUs. An engine takes most of a minute to start, so each run shows several things."""

import dataclasses
import inspect
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Config

from rlhf.generators.base import EnginePlan
from rlhf.models.pretrained import Pretrained
from support import tiny, vision
from support.engines import NO_SYNC, assert_responses_go_on_under_new_weights, dying, lay_fuses
from support.model_files import assert_same_model, published, store_in_mxfp4
from support.online_oracle import Oracle
from support.replay import ADAM, replay
from support.runs import write_jsonl
from support.settings import job

pytestmark = pytest.mark.vllm

SIZES = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}  # vLLM's narrowest heads
VLLM = [*ADAM, "generator=vllm", "generator.engines=1", "train.steps=3"]
ENDS = list(range(10, 14))
WITH_TORCHVISION = f"""
import os, sys
sys.path.append({str(Path(tiny.__file__).with_name("stand_ins"))!r})
os.environ["PYTHONPATH"] += os.pathsep + sys.path[-1]
"""


def start(runner, family, **changes):
    return tiny.save(family, runner.path / "start", **SIZES | changes)


def assert_in_step(run):
    assert all(line["sampler_gap"] < 1e-3 and line["grad_norm"] > 0 for line in run.steps())


def test_a_tied_model_samples_by_the_runs_settings_and_follows_every_update(runner):
    folder = start(runner, "llama")
    sampling = ["generator.temperature=0.7", "generator.top_p=0.8", f"generator.eos_token_ids={ENDS}".replace(" ", "")]
    evaluation = [f"data.eval={runner.data}", "eval.top_k=1", "eval.samples=2", "eval.pass_reward=0.1"]
    run = runner.launch(*VLLM, *sampling, *evaluation, "generator.stop=[x,y,z]", f"model.path={folder}")
    assert_in_step(run)
    replay(run, folder, temperature=0.7)
    stops = {*ENDS, *map(tiny.TOKENS.index, "xyz")}
    for sample in run.samples():
        assert not stops & set(sample["completion_ids"][:-1])
        assert sample["finished"] == (sample["completion_ids"][-1] in stops)
    assert len(stops & {sample["completion_ids"][-1] for sample in run.samples()}) > 2
    assert run.lines()[0]["eval/pass@1"] == run.lines()[0]["eval/pass@2"]


def test_an_untied_model_with_an_adapter_on_tensor_parallel_2(runner):
    settings = ["generator.tensor_parallel=2", "model.lora.rank=4", "cluster.processes=2"]
    settings += ["algorithm=ppo", "algorithm.critic.shared=true"]  # whose head is no part of the adapter
    assert_in_step(runner.launch(*VLLM, *settings, f"model.path={start(runner, 'qwen2')}"))


# It prints the sampler's log-prob of a step's first token, and sets the adapter where training would.
SET_ADAPTER = """
import sys, torch
from rlhf.train.update import Trainer
update = Trainer.update
def set_adapter(trainer, groups, *rest):
    print("sampled", float(groups[0].branches[0].per_token["sampler_logprobs"][0]), file=sys.stderr)
    result, weights = update(trainer, groups, *rest), trainer.learner.weights()
    for name, matrix in torch.load("adapter.pt").items():
        weights[f"weight/network.{name}.default.weight"].copy_(matrix)
    return result
Trainer.update = set_adapter
"""


def test_a_change_below_the_spacing_of_bf16_reaches_the_sampler(runner):
    """No weight is nearer to 0 than 1/16, so bf16 has a spacing of 2**-11 or more. Each changes by 0.4 times that."""
    network, change, ids = tiny.network("llama", **SIZES), 0.4 * 2**-11, torch.tensor([[tiny.BOS, 20, 30, 40]])
    linears = {name: each.weight for name, each in network.named_modules() if name.endswith("_proj")}
    with torch.no_grad():
        for weight in linears.values():
            weight.copy_((weight + weight.sign() * 0.07).bfloat16())
    network.save_pretrained(folder := tiny.save("llama", runner.path / "start", **SIZES))
    before, token = network(ids).logits[0, -1].log_softmax(-1).max(-1)
    before.backward()
    adapter = {}
    for name, weight in linears.items():  # the direction in which that token gains most
        left, _, right = torch.linalg.svd(weight.grad)
        adapter |= {f"{name}.lora_A": right[:1].sign(), f"{name}.lora_B": change * left[:, :1].sign()}
        merged = weight.detach() + adapter[f"{name}.lora_B"] @ adapter[f"{name}.lora_A"]
        assert merged.bfloat16().equal(weight.bfloat16())
        weight.data = merged
    gain = (network(ids).logits[0, -1].log_softmax(-1)[token] - before).item()
    torch.save(adapter, runner.path / "adapter.pt")
    prompt = "".join(tiny.TOKENS[index] for index in ids[0, 1:])
    data = write_jsonl(runner.path / "one.jsonl", [{"prompt": prompt}])
    settings = [f"model.path={folder}", f"data.train={data}", "data.chat_template=none", "train.batch_size=1"]
    settings += ["model.lora.rank=1", "model.lora.alpha=1", "strategy.precision=bf16", "generator.top_k=1"]
    run = runner.launch(*VLLM, *settings, "train.steps=2", before=SET_ADAPTER)
    assert [run.samples()[0]["prompt_ids"], run.samples()[-1]["completion_ids"][0]] == [ids[0].tolist(), token]
    first, second = (float(line.split()[1]) for line in runner.err.splitlines() if line.startswith("sampled "))
    assert second - first == pytest.approx(gain, rel=0.3)


@pytest.mark.parametrize("lora", ["", "model.lora.rank=4 model.lora.target_modules=[experts]"], ids=["whole", "lora"])
def test_a_mixture_of_experts(runner, lora):
    sizes = {"use_sliding_window": False, "layer_types": None, "moe_intermediate_size": 64}
    folder = start(runner, "qwen2_moe with a window", shared_expert_intermediate_size=64, **sizes)
    assert_in_step(runner.launch(*VLLM, *lora.split(), f"model.path={folder}"))


def test_gpt_oss_from_mxfp4_gets_its_sinks_and_experts(runner):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    store_in_mxfp4(folder := start(runner, "gpt_oss, a moe with sinks", head_dim=64, rope_parameters=rope))
    assert_in_step(runner.launch(*VLLM, f"model.path={folder}"))


def test_a_convolutional_hybrid(runner):
    folder = start(runner, "lfm2, a convolutional hybrid", conv_dim=128, block_dim=128)
    assert_in_step(runner.launch(*VLLM, f"model.path={folder}"))


def test_a_multimodal_checkpoint_whose_text_decoder_alone_is_trained(runner):
    """vLLM's delta rule for CPUs takes only bf16 and wide heads."""
    sizes = SIZES | {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = published("qwen3_5 with vision", runner.path / "start", **sizes)
    run = runner.launch(*VLLM, "strategy.precision=bf16", f"model.path={folder}", before=WITH_TORCHVISION)
    assert all(line["sampler_gap"] < 0.02 and line["grad_norm"] > 0 for line in run.steps())
    assert_same_model(folder, run.path / "model")


def with_images(runner, family, **changes):
    vision.write_pictures(runner.path)
    folder = vision.save(family, runner.path / "start", **SIZES | changes)
    data = write_jsonl(runner.path / "pictures.jsonl", vision.PROMPTS)
    return [*VLLM, f"model.path={folder}", f"data.train={data}", "train.batch_size=6"]


def test_images_in_tiles_follow_a_tower_that_is_trained(runner):
    settings = [*with_images(runner, "smolvlm"), "model.freeze_vision=false"]
    assert_in_step(runner.launch(*settings, before=WITH_TORCHVISION))


def test_images_with_positions_of_their_own_and_features_for_several_layers(runner):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
    settings = with_images(runner, "qwen3_vl", head_dim=32, rope_parameters=rope)
    assert_in_step(runner.launch(*settings, "model.lora.rank=4", before=WITH_TORCHVISION))


def test_an_engine_that_would_be_causal_inside_an_image_is_refused(runner):
    launch = runner.start(*with_images(runner, "gemma3", head_dim=32, sliding_window=32), before=WITH_TORCHVISION)
    assert launch.wait() == 1
    assert "an image's tokens also attend to its later ones" in launch.err


def test_routing_is_not_replayed_from_vllm_on_a_cpu(runner):
    message = runner.error(*VLLM, "generator.replay_routing=true", f"model.path={start(runner, 'qwen3_moe')}")
    assert "Choose generator=hf, or set generator.replay_routing=false." in message


def test_without_the_sync_the_run_stops(runner):
    launch = runner.start(*VLLM, f"model.path={start(runner, 'llama')}", before=NO_SYNC)
    assert launch.wait() == 1
    assert "its weights are stale or wrong" in launch.err
    assert len(runner.folder().steps()) == 1


@pytest.mark.parametrize("lora", ["", "model.lora.rank=4 model.lora.alpha=4"], ids=["whole", "adapter"])
def test_new_weights_do_not_wait_for_responses_under_way(runner, lora):
    settings = [*ADAM, "generator=vllm", "generator.engines=1", "generator.options.max_num_seqs=16", *lora.split()]
    assert_responses_go_on_under_new_weights(runner, start(runner, "llama"), *settings)


def test_episodes_on_a_ray_actor_apart_from_the_trainer_survive_its_death(runner):
    folder = start(runner, "qwen2")
    lay_fuses(runner, 3)
    run = runner.launch(*VLLM, *dying(runner), "cluster=ray", "generator.placement=own", f"model.path={folder}")
    assert "An engine's actor died" in runner.err
    assert sorted(sample["label"] for sample in run.samples()) == sorted(4 * list(range(10)))
    assert_in_step(run)
    Oracle().check(run, folder)


def test_tensor_parallel_follows_from_the_weights_and_the_memory(model_folder):
    settings, files = job("generator=vllm").generator, Pretrained(job(f"model.path={model_folder}").model)
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40, "num_key_value_heads": 8}
    files.config = Qwen2Config(num_hidden_layers=64, **sizes)  # 32B
    assert [settings.gpus_per_engine(files, int(room * 1e9), 8) for room in (140, 68, 20, 1)] == [1, 2, 8, 8]


@pytest.mark.parametrize(("is_shared", "backend"), [(True, "ipc"), (False, "nccl")])
def test_the_calls_that_need_a_gpu_fit_vllms_signatures(model_folder, is_shared, backend):
    from vllm import EngineArgs
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base, ipc_engine, nccl_common
    from vllm.v1.worker.gpu_worker import Worker

    from rlhf.generators import vllm_engine, vllm_transfer

    settings, plan = (
        job("generator=vllm", f"model.path={model_folder}"),
        EnginePlan(2, torch.bfloat16, is_shared, 0.5, True, "127.0.0.1"),
    )
    arguments = EngineArgs(**settings.generator.engine_arguments(plan, Pretrained(settings.model)))
    assert (arguments.weight_transfer_config.backend, arguments.enable_sleep_mode) == (backend, is_shared)

    source = vllm_transfer.PolicyWeightSource(lambda: iter([("large", torch.empty(1 << 27, 3, device="meta"))]))
    info = vllm_transfer.init_info(backend, source, engines=2, plan=plan)
    assert (info.backend, info.is_sender, info.packed_buffer_size_bytes) == (backend, True, 12 << 27)
    assert not vllm_transfer.init_info(backend, source, engines=0, plan=plan).is_sender

    class Handle:
        def __init__(self):
            self.calls = {}

        def submit(self, _, method, *args):
            inspect.signature(getattr(vllm_engine.VLLMEngine, method)).bind(None, *args)
            if method == "on_workers":
                inspect.signature(getattr(Worker, args[0])).bind(None, *args[1:])
                self.calls[args[0]] = args[1:]
            (done := Future()).set_result(None)
            return done

    client = vllm_transfer.EngineClient(engines := [Handle(), Handle()], gpus=2)
    assert isinstance(client, base.VLLMWeightSyncClient)
    inspect.signature(WeightTransferTrainerFactory.trainer_init).bind(info, client=client, source=source)
    kind, given = ipc_engine.IPCWeightTransferInitInfo, {}
    if backend == "nccl":
        kind = nccl_common.NCCLWeightTransferInitInfo
        given = {
            "master_address": info.master_address,
            "master_port": 1,
            "rank_offset": 1,
            "world_size": info.world_size,
        }
    client.init_weight_transfer_engine(dataclasses.asdict(kind(**given)))
    client.start_weight_update(), client.update_weights({}), client.finish_weight_update()
    received = [kind(**engine.calls["init_weight_transfer_engine"][0]) for engine in engines]
    assert backend == "ipc" or [(each.rank_offset, each.world_size) for each in received] == [(1, 5), (3, 5)]
    assert list(engines[1].calls)[2:] == ["start_weight_update", "update_weights", "finish_weight_update"]


def test_tensor_parallel_engines_avoid_cuda_ipc_under_expandable_segments(model_folder, monkeypatch):
    from vllm import EngineArgs

    def is_disabled(gpus):
        plan = EnginePlan(gpus, torch.bfloat16, False, 0.5, True, "127.0.0.1")
        arguments = settings.generator.engine_arguments(plan, Pretrained(settings.model))
        return EngineArgs(**arguments).disable_custom_all_reduce

    settings = job("generator=vllm", f"model.path={model_folder}")
    assert not is_disabled(2)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert [is_disabled(1), is_disabled(2)] == [False, True]


@pytest.mark.parametrize(("dtype", "takes_adapter"), [(torch.bfloat16, True), (torch.float32, False)])
def test_on_a_gpu_an_adapter_is_merged_in_fp32_for_which_vllm_has_no_kernel(model_folder, dtype, takes_adapter):
    given = job("generator=vllm", "model.lora.rank=4", f"model.path={model_folder}")
    arguments = given.generator.engine_arguments(EnginePlan(1, dtype, True, 0.5, True, ""), Pretrained(given.model))
    assert ("enable_lora" in arguments, "weight_transfer_config" in arguments) == (takes_adapter, not takes_adapter)
