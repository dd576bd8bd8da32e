# A small chess model, for about a million positions on two CPU cores. It needs no C++ compiler.
# chess.yaml has the tuned settings.
model:
  kind: board
  width: 64
  layers: 3
  heads: 4
  mlp_ratio: 2
train:
  micro_batch: 128
  lanes: 2
  muon_lr: 0.01
  warmup_steps: 50
run:
  data: data/chess
  dir: runs/cpu
  validate_every: 1000
  checkpoint_every: 250
