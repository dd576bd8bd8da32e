# Fine-tunes an instruct model with LoRA, on data from `cm6 prepare chat`.
# docs/chat.md describes the data, and docs/transformers.md the model's options.
model:
  kind: hf
  options:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32}
train:
  micro_batch: 4
  lanes: 2
  optimizer: adamw
  lr: 3e-4
  beta2: 0.999
  precision: auto
  warmup_steps: 10
run:
  data: data/chat
  dir: runs/chat
  log_every: 5
  validate_every: 100
  checkpoint_every: 50
