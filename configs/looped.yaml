# A chess model with one transformer block, which it runs four times.
# It also learns to work with fewer loops: try `cm6 eval RUN --loops 2`. docs/models.md explains how.
model:
  kind: board
  width: 64
  layers: 1
  loops: 4
  heads: 4
  mlp_ratio: 2
train:
  micro_batch: 64
  lanes: 2
  muon_lr: 0.01
  warmup_steps: 50
run:
  data: data/chess
  dir: runs/looped
  checkpoint_every: 250
