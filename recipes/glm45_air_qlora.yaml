# deepspeed finetune/train.py --recipe glm45_air_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-4.5-Air, with its routed experts frozen and in nf4 too.
# Planned, not measured, for 1 x 80 GB at 4,096 tokens: 73.8 GiB on each GPU, and 5 GiB on the host.
extends: glm45_air_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm45_air_qlora
