import torch

from support import oracle, tiny
from support.layouts import layouts
from support.offline import DOCUMENTS
from support.offline_oracle import Imitation, Student, assert_line, check, groups_of, ids
from support.online_oracle import Oracle, load
from support.replay import ADAM
from support.runs import write_jsonl


def pieces_of(row, limit=256):
    """After the first, a piece is read after the BOS and the token before it."""
    tokens = ids(f"<s>{row['text']}</s>")
    rest = [([tiny.BOS, tokens[at - 1]], tokens[at : at + limit - 2]) for at in range(limit, len(tokens), limit - 2)]
    return [(tokens[:1], tokens[1:limit]), *rest]


def test_whole_documents_equal_the_oracle(runner, model_folder):
    rows = [{"pieces": pieces_of(row)} for row in DOCUMENTS]
    check(runner.learn("pretrain", "train.micro_batch_tokens=40"), load(model_folder), Imitation(), rows, rows[:5])


def test_an_epoch_trains_every_token_of_split_documents_once(runner, model_folder):
    run = runner.train("algorithm=pretrain", *ADAM, "data.max_tokens=12", "train.steps=null", "train.batch_size=8")
    student, seen = Student(load(model_folder), Imitation()), []
    for line in run.steps():
        seen += (pieces := [(s["prompt_ids"], s["completion_ids"]) for (s,) in groups_of(run, line["step"])])
        assert_line(line, student.update([{"pieces": pieces}]))
    student.assert_ends_as(load(run.path / "model"))
    assert sorted(seen) == sorted(piece for row in DOCUMENTS for piece in pieces_of(row, 12))
    assert len(seen) == 20


class Mixed(Oracle):
    """Every update has all the documents."""

    def losses(self, samples, name):
        results = super().losses(samples, name)
        if not name:
            pieces = [piece for row in DOCUMENTS[:3] for piece in pieces_of(row)]
            results["pretrain/loss"] = -torch.cat([oracle.logprobs(self.policy, *piece) for piece in pieces]).mean()
            results["loss"] = results["loss"] + 0.3 * results["pretrain/loss"]
        return results


def auxiliary_losses(runner, rows):
    documents = write_jsonl(runner.path / "documents.jsonl", rows)
    quick = ["train.batch_size=2", "model.gradient_checkpointing=false"]
    return [*ADAM, f"algorithm.pretrain.data={documents}", "algorithm.pretrain.coef=0.3", *quick]


def test_it_is_mixed_into_grpo_even_when_no_response_teaches(runner, model_folder):
    runner.set_reward("def score(completions): return [1] * len(completions)")
    Mixed().check(runner.train(*auxiliary_losses(runner, DOCUMENTS[:3]), "train.micro_batch_tokens=1"), model_folder)


@layouts("single", "fsdp", "zero3")
def test_it_is_mixed_into_every_update_of_ppo(runner, model_folder, layout):
    train = runner.train if layout == ["strategy=single"] else runner.launch
    settings = ["algorithm=ppo", "algorithm.critic.shared=true", "algorithm.kl.coef=0", "train.micro_batch_tokens=40"]
    run = train(*auxiliary_losses(runner, DOCUMENTS[:3]), *settings, *layout)
    ppo = {"advantage": "reward", "whiten": True, "epochs": 2, "mini_batches": 2, "gae_lambda": 0.95}
    Mixed(critic="shared", **ppo).check(run, model_folder)


def test_mixed_in_documents_resume_exactly_and_may_not_change(runner):
    settings = [*auxiliary_losses(runner, DOCUMENTS), "algorithm.pretrain.batch_size=3", "algorithm=ppo"]
    whole = runner.train(*settings, name="whole")
    runner.train(*settings, "train.steps=1")
    runner.train(*settings).assert_same_run(whole)
    assert "critic/pretrain/loss" not in whole.steps()[0]
    auxiliary_losses(runner, DOCUMENTS[1:])
    assert "content of data.train" in runner.error(*settings)
