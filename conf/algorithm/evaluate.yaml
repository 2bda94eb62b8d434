_target_: rlhf.algorithms.evaluation.EvaluateSettings
