# deepspeed finetune/train.py --recipe glm4v_qlora.yaml data.train=train.jsonl
#
# QLoRA on the decoder of GLM-4V-9B, for one 16 GB GPU.
# Planned, not measured, for 1 x 16 GB at 4,096 tokens: 13.8 GiB on each GPU, and 13 GiB on the host.
extends: glm4v_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm4v_qlora
