train: trl-lib/ultrafeedback_binarized
eval: trl-lib/ultrafeedback_binarized
