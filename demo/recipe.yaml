# make sft
#
# The tiny model's vision encoder is random, so unlike a real one it must be trained too.
extends: glm4v_lora.yaml
model:
  path: runs/demo-inputs/model
tune:
  projector: lora
  vision: lora
data:
  train: runs/demo-inputs/train.jsonl
train:
  steps: 150
  batch_size: 24
  learning_rate: 3e-3
  warmup_steps: 10
output:
  dir: runs/demo
