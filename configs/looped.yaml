# One block, run four times. It also learns to make do with fewer: try `cm6 eval RUN --loops 2`.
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
