defaults:
  - local
  - _self_

_target_: rlhf.cluster.slurm.SlurmSettings
nodes: 1  # that the trainer runs on
spare_nodes: 0  # more nodes, for engines of their own and what is apart
gpus_per_node: ???  # that the job asks for, which may be 0
cpus_per_process: null  # null: 8 for each GPU, or 1
partition: null  # null: the cluster's default
account: null  # to charge
time: 1440  # the limit in minutes, or as [DAYS-]HOURS:MINUTES:SECONDS, which in YAML needs quotes
save_seconds: 600  # before the limit, at which the run saves and is requeued
max_requeues: 20  # at the time limit
options: {}  # more options of sbatch, such as {qos:high,exclusive:true}; mem is by default the share of a node that goes with the GPUs
apart:
  critic: 0  # processes of its own, with a GPU each; 0: the trainer's
  reference: 0  # processes of its own, with a GPU each; 0: the trainer's
  reward: 0  # processes of their own, with a GPU each; 0: the trainer's
  teacher: 0  # processes of its own for that of on_policy_distill, with a GPU each; 0: the trainer's
