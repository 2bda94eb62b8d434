train: trl-lib/kto-mix-14k
eval: trl-lib/kto-mix-14k
