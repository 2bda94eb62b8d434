# @package reward.judge
_target_: rlhf.rewards.judge.JudgeSettings
kind: judge  # a language model behind an OpenAI-compatible endpoint
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
url: ???  # the API's base, such as http://localhost:8000/v1
api_key_env: OPENAI_API_KEY  # the environment variable whose value, if set, is sent as a bearer token
model: null  # the model's name at the endpoint; null sends none
prompt_file: ???  # the judge's instructions, with {completion} or {completion_answer}, and {completion_reasoning}, {prompt} and {label} if wanted
pattern: '(?i)\bscore[\s*"]*[:=][\s*"]*(-?\d*\.?\d+)'  # a regular expression whose last match in the reply is the score
parameters: {}  # more fields of the request, such as max_tokens; temperature is 0 unless set here or refused by the server
images: true  # send a response's images along; false for a judge that reads only text
concurrency: 8  # requests at a time from each process
timeout_seconds: 180  # for each try; null: no limit
retries: 4  # more tries after a time-out, a lost connection, or HTTP 408, 429 or 5xx
fallback: null  # for a response whose scoring fails: a number, or skip; null stops the run
