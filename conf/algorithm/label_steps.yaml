# @package _global_
algorithm:
  _target_: rlhf.algorithms.step_labels.LabelStepsSettings
  group_size: 8  # continuations from each step
  labels: hard  # hard: whether any of them passes; soft: the share that do
  pass_reward: 1.0  # the least reward that passes
  step_separator: "\n"  # follows each step; on the command line, \n is a newline
train:
  batch_size: 32
