_target_: rlhf.environments.base.NoEnvironment
