# A small GPT over the raw slots, for a CPU. It assumes nothing about the context, and so learns chess far more slowly.
model:
  kind: causal
  width: 64
  layers: 3
  heads: 4
  mlp_ratio: 2
train:
  micro_batch: 64
  lanes: 2
  muon_lr: 0.01
  warmup_steps: 50
run:
  data: data/chess
  dir: runs/causal
  checkpoint_every: 250
