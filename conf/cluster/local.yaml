_target_: rlhf.cluster.local.LocalSettings
processes: null  # on this node; null: one for each visible GPU, else 1, or those that torchrun has started
stall_minutes: 5  # after so long without progress on any rank, say what each is doing
timeout_minutes: null  # after so long without progress, stop; null: never
