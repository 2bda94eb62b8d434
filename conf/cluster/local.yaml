_target_: rlhf.cluster.local.LocalSettings
processes: null  # on a node; null: one for each GPU, or for half of them if engines have their own; else 1, or those that torchrun has started
stall_minutes: 5  # after so long without progress on any rank, say what each is doing
timeout_minutes: null  # after so long without progress, stop; null: never
