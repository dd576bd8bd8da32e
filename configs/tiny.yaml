# A tiny chess model that trains in seconds on a CPU, for trying out a launch, a pause and a resume.
# For tokens or text, add `--set model.kind=causal`.
model:
  kind: board
  width: 32
  layers: 1
  heads: 4
  dropout: 0.1
train:
  micro_batch: 16
  lanes: 2
  max_steps: 100
  warmup_steps: 5
run:
  data: data/chess
  dir: runs/tiny
  log_every: 5
  checkpoint_every: 20
