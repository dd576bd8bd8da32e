# A GPT that trains from scratch on data from `cm6 prepare tokens` or `cm6 prepare text`.
# It has the size that nanoGPT suggests for a CPU.
model:
  kind: causal
  width: 128
  layers: 4
  heads: 4
train:
  micro_batch: 6
  lanes: 2
  muon_lr: 0.01
  warmup_steps: 50
run:
  data: data/text
  dir: runs/text
  validate_every: 500
  checkpoint_every: 500
