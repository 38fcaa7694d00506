# deepspeed finetune/train.py --recipe glm4_full.yaml data.train=train.jsonl
#
# Full fine-tuning of GLM-4-9B-Chat. For any other text model, set model.path.
# Planned, not measured, for 4 x 24 GB at 4,096 tokens: 20.3 GiB on each GPU, and 241 GiB on the host.
model:
  path: zai-org/glm-4-9b-chat
tune:
  language: full
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 3
  batch_size: 16
  learning_rate: 1e-5
deepspeed: zero3_offload.json
output:
  dir: runs/glm4_full
