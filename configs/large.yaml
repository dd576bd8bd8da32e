# Fine-tunes all 8 billion weights of a model on two 80 GB GPUs, on data from `cm6 prepare chat --block-size 2048`.
# docs/sharding.md says how much memory and disk space that takes.
model:
  kind: hf
  options:
    name: ibm-granite/granite-3.3-8b-instruct
    gradient_checkpointing: true
train:
  shard: true
  micro_batch: 1
  lanes: 16
  optimizer: adamw
  lr: 1e-5
  beta2: 0.999
  precision: bf16
run:
  data: data/chat
  dir: runs/large
  log_every: 5
  validate_every: 200
  checkpoint_every:
  checkpoint_minutes: 60
  keep_last: 2
  timeout_minutes: 60 # Rank 0 hashes and writes about 100 GB for each checkpoint.
