# deepspeed finetune/train.py --recipe glm4_kto.yaml data.train=labelled.jsonl
#
# KTO with LoRA on GLM-4-9B-Chat, from replies that are labelled true or false. To start from an SFT run, add
# lora.init_from=RUN/adapter.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.5 GiB on each GPU, and 6 GiB on the host.
extends: glm4_lora.yaml
data:
  train: data/labelled.jsonl
train:
  objective: kto
  epochs: 1
  learning_rate: 5e-6
output:
  dir: runs/glm4_kto
