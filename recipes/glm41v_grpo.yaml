# deepspeed finetune/train.py --recipe glm41v_grpo.yaml data.train=questions.jsonl
#
# GRPO with LoRA on GLM-4.1V-9B-Thinking, for questions about images that have a mathematical answer.
# Planned, not measured, for 1 x 80 GB with the longest replies: 52.9 GiB on each GPU, and 8 GiB on the host.
extends: glm41v_lora.yaml
data:
  train: data/questions.jsonl
  max_length: 2048
train:
  objective: grpo
  epochs: 1
  batch_size: 8
  learning_rate: 1e-5
  schedule: constant
rollout:
  samples: 8
  max_new_tokens: 2048
rewards:
  - math
  - {function: format, weight: 0.2}
output:
  dir: runs/glm41v_grpo
  save_every: 20
