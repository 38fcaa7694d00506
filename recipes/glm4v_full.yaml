# deepspeed finetune/train.py --recipe glm4v_full.yaml data.train=train.jsonl
#
# Full fine-tuning of GLM-4V-9B. Add tune.vision=frozen to freeze the vision encoder.
# Planned, not measured, for 4 x 24 GB at 4,096 tokens: 12.5 GiB on each GPU, and 361 GiB on the host.
model:
  path: zai-org/glm-4v-9b
tune:
  language: full
  projector: full
  vision: full
data:
  train: data/train.jsonl
  max_length: 4096
train:
  epochs: 3
  batch_size: 16
  learning_rate: 1e-5
deepspeed: zero3_offload.json
output:
  dir: runs/glm4v_full
