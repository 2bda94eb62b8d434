_target_: rlhf.cluster.local.LocalSettings
processes: null  # only 1 is supported
