# The tuned recipe for two CPU cores, on a curriculum of --layout v2. docs/measurements.md has its data, time and scores.
model:
  kind: board
  width: 64
  layers: 3
  heads: 4
  mlp_ratio: 2
  tactics: true
  value_weight: 0.1
train:
  micro_batch: 96
  lanes: 2
  muon_lr: 0.007
  warmup_steps: 50
  compile: true
run:
  data: data/chess
  dir: runs/chess
  validate_every: 2000
  probe_every: 2000
  checkpoint_every: 500
