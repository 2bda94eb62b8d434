defaults:
  - local
  - _self_

_target_: rlhf.cluster.slurm.SlurmSettings
nodes: 1  # that the trainer runs on
gpus_per_node: ???  # under Slurm all that a node is asked for, which may be 0; on Ray the trainer's, or null for this machine's
cpus_per_process: null  # null: 8 for each GPU, or 1
partition: null  # null: the cluster's default
account: null  # to charge
time: 1440  # the limit in minutes, or as [DAYS-]HOURS:MINUTES:SECONDS
save_seconds: 600  # before the limit, at which the run saves and is requeued
max_requeues: 20  # at the time limit
options: {}  # more options of sbatch, such as {qos:high,mem:0,exclusive:true}
