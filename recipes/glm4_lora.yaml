# deepspeed finetune/train.py --recipe glm4_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-4-9B-Chat. For any other text model, set model.path.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.2 GiB on each GPU, and 5 GiB on the host.
model:
  path: zai-org/glm-4-9b-chat
tune:
  language: lora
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
  dir: runs/glm4_lora
