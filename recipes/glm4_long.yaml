# deepspeed finetune/train.py --recipe glm4_long.yaml data.train=train.jsonl
#
# LoRA on GLM-4-9B-Chat-1M, with its whole context. The GPUs share any conversation that is too long for one.
# Planned, not measured, for 8 x 80 GB at 1,048,576 tokens: 73.1 GiB on each GPU, and 51 GiB on the host.
extends: glm4_lora.yaml
model:
  path: zai-org/glm-4-9b-chat-1m
data:
  max_length: 1048576
train:
  batch_size: 8
output:
  dir: runs/glm4_long
