# deepspeed finetune/train.py --recipe glm5_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-5, with its routed experts frozen. Its 16-bit weights take about 1.5 TB, so glm5_qlora.yaml or an FP8 copy
# needs far fewer GPUs. On 32, add train.batch_size=32, so that each has a conversation.
# Planned, not measured, for 32 x 80 GB at 4,096 tokens: 73.9 GiB on each GPU, and 28 GiB on the host.
model:
  path: zai-org/GLM-5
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
  dir: runs/glm5_lora
