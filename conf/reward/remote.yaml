# @package reward.remote
_target_: rlhf.rewards.remote.RemoteSettings
kind: remote  # a server that speaks OpenRLHF's protocol
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
url: ???  # such as http://localhost:5000/get_reward, or a list of replicas
api_key_env: RLHF_REWARD_TOKEN  # the environment variable whose value, if set, is sent as a bearer token
batch_size: 16  # responses a request
images: false  # send each response's images too, as data URLs in the list images
concurrency: 8  # requests at a time from each process
timeout_seconds: 180  # for each try; null: no limit
retries: 4  # more tries after a time-out, a lost connection, or HTTP 408, 429 or 5xx
fallback: null  # for a response whose scoring fails: a number, or skip; null stops the run
