# deepspeed finetune/train.py --recipe glm53_flash_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-5.3-Flash. Its FP8 weights, the routed experts too, become nf4 as they load.
# Planned, not measured, for 4 x 80 GB at 4,096 tokens: 74.0 GiB on each GPU, and 20 GiB on the host.
extends: glm53_flash_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm53_flash_qlora
