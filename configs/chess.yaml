# The tuned settings for chess on two CPU cores, on data from `cm6 prepare chess --layout v2`.
# docs/measurements.md has the data that they were tuned on, the training time and the scores.
model:
  kind: board
  width: 64
  layers: 2
  heads: 2
  mlp_ratio: 2
  tactics: true
  lookahead: 24
  value_weight: 0.1
train:
  micro_batch: 96
  lanes: 2
  muon_lr: 0.005
  warmup_steps: 50
  compile: true
run:
  data: data/chess
  dir: runs/chess
  validate_every: 3200
  probe_every: 3200
  checkpoint_every: 1000
