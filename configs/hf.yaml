# Fine-tunes a pretrained Hugging Face model, on data from `cm6 prepare text` or `cm6 prepare chat`.
# docs/transformers.md describes the model's options.
model:
  kind: hf
  options:
    name: distilbert/distilgpt2
train:
  micro_batch: 4
  lanes: 2
  optimizer: adamw
  lr: 5e-5
  beta2: 0.999
  precision: auto
run:
  data: data/text
  dir: runs/hf
  validate_every: 200
  checkpoint_every: 200
