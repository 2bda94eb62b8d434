# @package hydra
# Where run folders go, unless output_dir is given.
run:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${rlhf.token:}
sweep:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${rlhf.token:}
  subdir: ???  # unless you set it, the job's swept values, such as optimizer.lr=1e-6,seed=0
