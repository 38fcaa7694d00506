# deepspeed finetune/train.py --recipe glm4_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-4-9B-Chat, for a GPU that is too small for 16-bit weights.
# Planned, not measured, for 1 x 16 GB at 4,096 tokens: 13.8 GiB on each GPU, and 5 GiB on the host.
extends: glm4_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm4_qlora
