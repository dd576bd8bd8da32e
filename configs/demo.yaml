# For `make demo`: one epoch over the generated chess games, which takes a minute or two on two CPU cores.
model:
  kind: board
  width: 48
  layers: 2
  heads: 4
  mlp_ratio: 2
train:
  micro_batch: 64
  lanes: 2
run:
  data: data/demo
  dir: runs/demo
  log_every: 10
  validate_every: 250
  checkpoint_every: 250
