# deepspeed finetune/train.py --recipe glm45_air_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-4.5-Air, with its routed experts frozen. For GLM-4.5 to 4.7, set model.path.
# Planned, not measured, for 4 x 80 GB at 4,096 tokens: 74.1 GiB on each GPU, and 15 GiB on the host.
model:
  path: zai-org/GLM-4.5-Air
tune:
  language: lora
  router: frozen
lora:
  rank: 8
  alpha: 32
  targets: all-linear
  experts: false
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 3
  batch_size: 16
  learning_rate: 1e-4
deepspeed: zero3_offload.json
output:
  dir: runs/glm45_air_lora
