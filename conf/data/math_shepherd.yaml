train: trl-lib/math_shepherd
eval: trl-lib/math_shepherd
eval_rows: 1000
