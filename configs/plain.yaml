# For a task that is to train as a plain PyTorch loop does: at a steady learning rate, with no clipping.
# Unless the task has optimizers of its own, the optimizer is torch.optim.AdamW with torch's defaults.
train:
  lr: 1e-3
  beta2: 0.999
  warmup_steps: 0
  decay_fraction: 0
  clip_norm: null
