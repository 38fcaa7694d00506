# deepspeed finetune/train.py --recipe glm53_flash_lora.yaml data.train=train.jsonl
#
# LoRA on the decoder of GLM-5.3-Flash, whose frozen weights stay in FP8 as published.
# Planned, not measured, for 8 x 80 GB at 4,096 tokens: 74.1 GiB on each GPU, and 29 GiB on the host.
extends: glm5_lora.yaml
model:
  path: zai-org/GLM-5.3-Flash
output:
  dir: runs/glm53_flash_lora
