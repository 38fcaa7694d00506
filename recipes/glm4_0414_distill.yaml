# deepspeed finetune/train.py --recipe glm4_0414_distill.yaml data.train=questions.jsonl
#
# On-policy distillation of GLM-4-32B-0414, in nf4, into a LoRA adapter on GLM-4-9B-0414.
# Planned, not measured, for 1 x 80 GB with the longest replies: 73.0 GiB on each GPU, and 8 GiB on the host.
extends: glm4_0414_lora.yaml
lora:
  rank: 32
data:
  train: data/questions.jsonl
  max_length: 1024
train:
  objective: distill
  epochs: 1
  batch_size: 32
rollout:
  samples: 2
  max_new_tokens: 1024
teacher:
  path: zai-org/GLM-4-32B-0414
  quantize: nf4
output:
  dir: runs/glm4_0414_distill
  save_every: 20
