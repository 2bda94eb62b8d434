defaults:
  - local
  - _self_

_target_: rlhf.cluster.ray.RaySettings
address: null  # of a cluster to join, or auto; null: RAY_ADDRESS, or else a Ray of the run's own on this machine
nodes: 1  # that the trainer runs on
gpus_per_node: null  # under Slurm all that a node is asked for, which may be 0; on Ray the trainer's, or null for this machine's
max_restarts: 3  # from the last checkpoint, after a trainer dies
wait_minutes: 10  # for resources that are in use
