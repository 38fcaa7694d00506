# deepspeed finetune/train.py --recipe glm47_flash_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-4.7-Flash, with its routed experts frozen.
# Planned, not measured, for 4 x 24 GB at 4,096 tokens: 21.5 GiB on each GPU, and 14 GiB on the host.
model:
  path: zai-org/GLM-4.7-Flash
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
  dir: runs/glm47_flash_lora
