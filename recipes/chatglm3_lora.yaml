# deepspeed finetune/train.py --recipe chatglm3_lora.yaml data.train=train.jsonl
#
# LoRA on ChatGLM3-6B. For ChatGLM2, add model.path=zai-org/chatglm2-6b.
# Planned, not measured, for 1 x 16 GB at 4,096 tokens: 13.7 GiB on each GPU, and 5 GiB on the host.
model:
  path: zai-org/chatglm3-6b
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
  dir: runs/chatglm3_lora
