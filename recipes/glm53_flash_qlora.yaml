# deepspeed finetune/train.py --recipe glm53_flash_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-5.3-Flash. Its FP8 weights, the routed experts too, become nf4 as they load.
extends: glm53_flash_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm53_flash_qlora
