# @package logger.mlflow
_target_: rlhf.loggers.mlflow.MLflowSettings
tracking_uri: null  # null: $MLFLOW_TRACKING_URI, or sqlite:///mlflow.db in the working folder
experiment: null  # null: $MLFLOW_EXPERIMENT_NAME, or rlhf
name: null  # null: the name of the run's folder
every: 1  # steps between logs of the metrics; the first step, the last and every evaluation are logged too
