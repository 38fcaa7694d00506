# deepspeed finetune/train.py --recipe glm41v_lora.yaml data.train=train.jsonl
#
# LoRA on the decoder of GLM-4.1V-9B. For GLM-4.6V-Flash, set model.path.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.3 GiB on each GPU, and 7 GiB on the host.
model:
  path: zai-org/GLM-4.1V-9B-Thinking
  max_pixels: 1254400
tune:
  language: lora
  projector: frozen
  vision: frozen
lora:
  rank: 8
  alpha: 32
  targets: all-linear
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 3
  batch_size: 16
  learning_rate: 1e-4
deepspeed: zero3_offload.json
output:
  dir: runs/glm41v_lora
