import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlhf.config.command_line import plan
from rlhf.config.groups import GROUPS, Groups
from rlhf.config.recipes import named_recipes
from rlhf.config.validation import as_recipe, validate
from rlhf.errors import UserError
from support.settings import job

NEEDED = {
    "algorithm=custom": ["algorithm.path=a.py:B"],
    "algorithm=custom_offline": ["algorithm.path=a.py:B"],
    "algorithm=distill": ["algorithm.teacher.path=large"],
    "algorithm=on_policy_distill": ["algorithm.teacher.path=large"],
    "recipe=llama8b_dpo_long": ["data.train=pairs.jsonl"],
    "reward=function": ["reward.function.path=a.py:f", "data=gsm8k"],
    "reward=remote": ["reward.remote.url=http://127.0.0.1:1", "data=gsm8k"],
    "cluster=slurm": ["cluster.gpus_per_node=8"],
    "reward=model": ["reward.model.path=a"],
    "reward=environment": ["data=gsm8k"],
    "reward=code": ["data.train=problems.jsonl"],
    "environment=tools": ["environment.tools=a.py:b"],
    "environment=agent": ["environment.path=a.py:b", "data=gsm8k"],
    "environment=custom": ["environment.path=a.py:B", "data=gsm8k"],
    "environment=openenv": ["environment.url=http://127.0.0.1:1"],
    "environment=verifiers": ["environment.id=a"],
    "reward=judge": ["reward.judge.url=http://127.0.0.1:1", "reward.judge.prompt_file=a.txt", "data=gsm8k"],
}


def test_qwen7b_composes_into_a_whole_run():
    settings = job("algorithm=grpo", "model=qwen7b")
    assert settings.model.path == "Qwen/Qwen2.5-7B-Instruct"
    assert (settings.data.train, settings.data.subset, settings.data.eval) == ("openai/gsm8k", "main", "openai/gsm8k")
    assert list(settings.reward) == ["math"]
    assert (settings.algorithm.group_size, settings.algorithm.kl.coef, settings.optimizer.lr) == (8, 0, 1e-6)
    assert (settings.generator.max_new_tokens, settings.generator.temperature) == (512, 1)


@pytest.mark.parametrize(
    "choice",
    [
        pytest.param(f"{group}={option}", marks=[pytest.mark.deepspeed] if option == "deepspeed" else [])
        for group in GROUPS
        for option in Groups().options(group)
    ]
    + [f"recipe={name}" for name in named_recipes(Groups())],
)
def test_every_option_composes_and_its_record_gives_the_same_job(choice, tmp_path):
    (composition,) = plan([choice, *NEEDED.get(choice, [])])
    (tmp_path / "config.yaml").write_text(as_recipe(composition, validate(composition)))
    assert job(f"recipe={tmp_path}/config.yaml") == validate(composition)


def test_the_command_line_wins_over_a_recipe_and_a_chosen_group_drops_its_keys(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "defaults: [{override /reward: format}]\nmodel: {path: mine}\noptimizer: {lr: 1e-4}\ntrain: {steps: 7}"
    )
    settings = job(f"recipe={recipe}", "train.steps=9")
    assert (settings.model.path, settings.optimizer.lr, settings.train.steps) == ("mine", 1e-4, 9)
    assert list(settings.reward) == ["format"]
    assert job(f"recipe={recipe}", "model=qwen7b").model.path == "Qwen/Qwen2.5-7B-Instruct"


def test_nothing_of_a_data_preset_lingers(tmp_path):
    (composition,) = plan([])
    (tmp_path / "config.yaml").write_text(as_recipe(composition, validate(composition)))
    for start in ([], [f"recipe={tmp_path}/config.yaml"], ["recipe=quickstart"]):
        data = job(*start, "data.train=mine.jsonl").data
        assert (data.subset, data.split, data.eval, data.eval_subset) == (None,) * 4
    assert job("data.eval=held.jsonl", "data.train=mine.jsonl").data.eval == "held.jsonl"
    data = job("data.eval=held.jsonl").data
    assert (data.subset, data.eval_subset) == ("main", None)


def test_rewards_under_names_of_their_own(tmp_path):
    arguments = ["reward=[math,format]", "+reward.tags.style=think", "+reward.tags.kind=format", "~reward.format"]
    (composition,) = plan(arguments)
    settings = validate(composition)
    assert {name: entry.kind for name, entry in settings.reward.items()} == {"math": "math", "tags": "format"}
    assert (settings.reward["tags"].style, settings.reward["tags"].weight) == ("think", 1)
    (tmp_path / "config.yaml").write_text(as_recipe(composition, settings))
    assert job(f"recipe={tmp_path}/config.yaml") == settings


@pytest.mark.parametrize(
    "text", ["~/a=b/é.jsonl", "007", "1.50", "1e5", "my data (1).jsonl", r"^\d{1,3}\(x\)$", "[a-z]+[0-9]", "a: #b"]
)
def test_text_arrives_as_typed(text):
    assert job(f"data.train={text}").data.train == text


def test_text_survives_the_record(tmp_path):
    (composition,) = plan([r"generator.stop=['\${x}','no','1e5','a\\\${b']", "data.train=007"])
    settings = validate(composition)
    assert settings.generator.stop[:3] == ["${x}", "no", "1e5"]
    (tmp_path / "config.yaml").write_text(as_recipe(composition, settings))
    assert job(f"recipe={tmp_path}/config.yaml") == settings


def test_collections_may_hold_what_hydras_grammar_cannot():
    settings = job("generator.stop=[</answer>,é]", "data.eval={a:~/a.jsonl,b:b.jsonl}")
    assert settings.generator.stop == ["</answer>", "é"]
    assert settings.data.eval == {"a": "~/a.jsonl", "b": "b.jsonl"}


@pytest.mark.parametrize(
    ("typed", "stop"),
    [
        (r"\n\n", ["\n\n"]),
        (r"[\nQ:]", ["\nQ:"]),
        (r'["\n","a,b"]', ["\n", "a,b"]),
        ("[####]", ["####"]),
        ("[Question:,</answer>]", ["Question:", "</answer>"]),
        ("[/INST] ", ["[/INST] "]),
    ],
)
def test_stop_texts(typed, stop):
    assert job(f"generator.stop={typed}").generator.stop == stop


def test_interpolation():
    assert job("seed=3", "output_dir=runs/${seed}").output_dir == "runs/3"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lrr=1", "no setting optimizer.lrr. Did you mean optimizer.lr?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("+train.nonsense=1", "no setting train.nonsense"),
        ("algoritm=grpo", "Did you mean algorithm?"),
        ("model=qwen7", "no model=qwen7. Did you mean qwen7b?"),
        ("model=org/name", "model.path="),
        ("recipe=quick_start", "Did you mean quickstart?"),
        ("recipe=lost.yaml", "no file lost.yaml"),
        ("reward.function.path=a.py:f", "needs reward=function"),
        ("reward.mine.weight=2", "reward.mine.kind=KIND"),
        ("reward.mine.kind=magic", "no reward=magic"),
        ("reward=function data=gsm8k", "reward.function.path must be set"),
        ("reward=function reward.function.path=a.py:f", "needs your own data"),
        ("reward=format reward.format.pattern=(", "reward.format.pattern=(: this is no regular expression"),
        ("algorithm.group_size=1", "algorithm.advantage=standardised compares"),
        ("algorithm.kl=0.1", "algorithm.kl holds several settings"),
        ("train.steps=many", "train.steps=many: it should be a valid integer"),
        ("train.steps=true", "train.steps=True: it should not be true or false"),
        (
            "train.micro_batch_tokens=0",
            "train.micro_batch_tokens=0: it should be greater than 0, or it should be 'auto'",
        ),
        ("optimizer.lr=nan", "optimizer.lr=nan: it should be a finite number"),
        ("optimizer.schedule=step", "'constant', 'linear' or 'cosine'"),
        ("optimizer.lr=1e-6,3e-6", "Add -m"),
        ("strategy.context_parallel=2", "must divide the number of processes"),
        ("output_dir=${nowhere}", "output_dir: Interpolation key 'nowhere' not found"),
        ("hydra.run.dirr=x", "Could not override 'hydra.run.dirr'"),
        ("algorithm=gpro", "Did you mean grpo?"),
        ("quickstart", "key=value"),
    ],
)
def test_a_mistake_names_its_cause(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        job(*arguments.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [("train: {step: 3}", "Did you mean train.steps"), ("a: [", "isn't a YAML mapping"), ("- 1", "must be a mapping")],
)
def test_a_mistake_in_a_recipe(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        job(f"recipe={tmp_path}/mine.yaml")


def test_sweep_jobs_get_folders_named_by_their_values():
    jobs = plan(["-m", "model=qwen7b,llama8b", "optimizer.lr=1e-6,3e-6", "reward=[math,format]", "output_dir=out"])
    assert [each.values["output_dir"] for each in jobs] == [
        f"out/model={model},optimizer.lr={lr}" for model in ("qwen7b", "llama8b") for lr in ("1e-6", "3e-6")
    ]
    assert [validate(each).optimizer.lr for each in jobs] == [1e-6, 3e-6] * 2


@pytest.mark.parametrize(
    "sweep", ["data.train=../a/x,.._a/x,~/é", "seed=range(3)", "reward=[math],[format],[math,format]"]
)
def test_sweep_folders_are_distinct_siblings(sweep):
    folders = {Path(each.values["output_dir"]) for each in plan(["-m", sweep])}
    assert (len(folders), len({folder.parent for folder in folders})) == (3, 1)


def test_each_launch_gets_a_new_dated_folder():
    first, second = job().output_dir, job().output_dir
    assert first != second
    assert re.match(r"outputs/\d{4}-\d\d-\d\d", first)


def test_own_options_and_recipes_from_a_config_dir(tmp_path):
    for name, text in {"model/mine.yaml": "path: ./mine", "recipe/ours.yaml": "model: mine\nseed: 5"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    settings = job("--config-dir", str(tmp_path), "recipe=ours")
    assert (settings.model.path, settings.seed) == ("./mine", 5)


def test_help_describes_every_setting(capsys):
    assert plan([f"reward=[{','.join(Groups().options('reward'))}]", "--help"]) == []
    settings = capsys.readouterr().out.partition("\nsettings:\n")[2].splitlines()
    assert len(settings) > 50
    assert [line for line in settings if "  " not in line.strip()] == []


@pytest.mark.parametrize("argument", ["--help", "optimizer.lrr=1"])
def test_help_and_mistyped_keys_do_not_wait_for_torch(argument):
    program = f"import sys; from rlhf.run import main; main([{argument!r}]); print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.splitlines()[-1] == "False"
