# deepspeed finetune/train.py --recipe glm53_lora.yaml data.train=train.jsonl
#
# LoRA on GLM-5.3, whose frozen weights stay in FP8 as published. For another FP8 copy, set model.path.
extends: glm5_lora.yaml
model:
  path: zai-org/GLM-5.3
output:
  dir: runs/glm53_lora
