_target_: rlhf.algorithms.custom.CustomSettings
path: ???  # file.py:name or package.module:name of your loss, which is given one prompt's responses
kwargs: {}  # its keyword arguments
group_size: 8  # responses a prompt
needs_reference: false  # give it the reference's log-probs too
reference:
  path: null  # null: the model that the run started from
  revision: null  # Hub branch, tag or commit
