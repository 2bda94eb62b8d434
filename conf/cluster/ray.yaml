defaults:
  - local
  - _self_

_target_: rlhf.cluster.ray.RaySettings
address: null  # of a cluster to join, or auto; null: RAY_ADDRESS, or else a Ray of the run's own on this machine
nodes: 1  # that the trainer runs on
gpus_per_node: null  # that the run may use, which may be 0; null: as many as this machine has
max_restarts: 3  # from the last checkpoint, after a trainer dies
wait_minutes: 10  # for resources that are in use
variables: []  # environment variables that your own code needs on every node, besides HF_*, NCCL_* and their kin
apart:
  critic: 0  # processes of its own, with a GPU each; 0: the trainer's
  reference: 0  # processes of its own, with a GPU each; 0: the trainer's
  reward: 0  # processes of their own, with a GPU each; 0: the trainer's
  teacher: 0  # processes of its own for that of on_policy_distill, with a GPU each; 0: the trainer's
