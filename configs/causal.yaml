# A small GPT over the raw tokens of a chess sample, for a CPU. It assumes nothing about what the tokens mean,
# so it learns chess far more slowly than the board model. docs/models.md describes both models.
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
