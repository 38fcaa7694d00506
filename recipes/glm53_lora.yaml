# deepspeed finetune/train.py --recipe glm53_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-5.3, whose frozen weights stay in FP8 as published. For another FP8 copy, set model.path.
# Planned, not measured, for 16 x 80 GB at 4,096 tokens: 73.9 GiB on each GPU, and 28 GiB on the host.
extends: glm5_lora.yaml
model:
  path: zai-org/GLM-5.3
output:
  dir: runs/glm53_lora
