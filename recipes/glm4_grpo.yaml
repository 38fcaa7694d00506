# deepspeed finetune/train.py --recipe glm4_grpo.yaml data.train=questions.jsonl
#
# GRPO with LoRA on GLM-4-9B-Chat, for questions with a mathematical answer. For another task, replace the rewards.
# Planned, not measured, for 1 x 24 GB with the longest replies: 21.5 GiB on each GPU, and 5 GiB on the host.
extends: glm4_lora.yaml
data:
  train: data/questions.jsonl
  max_length: 1024
train:
  objective: grpo
  epochs: 1
  batch_size: 8
  learning_rate: 1e-5
  schedule: constant
rollout:
  samples: 8
  max_new_tokens: 1024
rewards: [math]
output:
  dir: runs/glm4_grpo
  save_every: 20
