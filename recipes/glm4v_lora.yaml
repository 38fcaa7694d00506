# deepspeed finetune/train.py --recipe glm4v_lora.yaml data.train=train.jsonl
#
# LoRA on the decoder of GLM-4V-9B. An image takes 1,602 of a conversation's tokens.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.2 GiB on each GPU, and 13 GiB on the host.
model:
  path: zai-org/glm-4v-9b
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
  dir: runs/glm4v_lora
