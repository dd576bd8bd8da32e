# A chess model for 16 million positions or more, on a node with two GPUs.
# These values are only a starting point: they have not been tried on a GPU.
model:
  kind: board
  width: 512
  layers: 8
  heads: 8
train:
  micro_batch: 1024
  lanes: 2
  lr: 1e-3
  muon_lr: 0.01
  warmup_steps: 200
  compile: true
run:
  data: data/chess
  dir: runs/two-gpu
  device: cuda
  log_every: 50
  validate_every: 500
  checkpoint_every: none
  checkpoint_minutes: 10
  keep_every: 2000
