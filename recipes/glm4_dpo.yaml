# deepspeed finetune/train.py --recipe glm4_dpo.yaml data.train=pairs.jsonl
#
# DPO with LoRA on GLM-4-9B-Chat. To start from an SFT run, add lora.init_from=RUN/adapter.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.5 GiB on each GPU, and 6 GiB on the host.
extends: glm4_lora.yaml
data:
  train: data/pairs.jsonl
train:
  objective: dpo
  epochs: 1
  learning_rate: 5e-6
output:
  dir: runs/glm4_dpo
