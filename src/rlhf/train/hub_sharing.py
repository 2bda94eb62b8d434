"""Lets the ranks of a run share what the Hub tells any of them."""

import secrets

from torch.distributed import PrefixStore

from rlhf.cluster.rank_info import RankInfo, connect
from rlhf.hub import ANSWERS
from rlhf.models.files import locate
from rlhf.protocols import Ranks
from rlhf.rewards.model import ModelRewardSettings
from rlhf.train.job import Job


def share_hub_answers(job: Job, ranks: Ranks) -> None:
    """Forgets an earlier run's answers, so that each run of a sweep or a notebook asks anew. All ranks call this."""
    store = None
    if ranks.size > 1 and (rank_info := RankInfo.from_environment()):
        store = PrefixStore(f"hub/{ranks.first(secrets.token_hex)}", connect(rank_info).store)
    ANSWERS.start_run(store)

    def locate_reward_models() -> None:
        """Those that are placed apart load in no rank, but their processes get the ranks' answers."""
        for name, entry in job.reward.items():
            if isinstance(entry, ModelRewardSettings):
                locate(f"reward.{name}", entry.path, entry.revision)

    ranks.each(locate_reward_models)
