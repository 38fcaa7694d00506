# deepspeed finetune/train.py --recipe glm47_flash_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-4.7-Flash, with its routed experts frozen and in nf4 too.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 21.2 GiB on each GPU, and 4 GiB on the host.
extends: glm47_flash_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm47_flash_qlora
