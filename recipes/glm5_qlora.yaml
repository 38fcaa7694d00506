# deepspeed finetune/train.py --recipe glm5_qlora.yaml data.train=train.jsonl
#
# QLoRA on GLM-5, with its routed experts frozen and in nf4 too. For GLM-5.1 and 5.2, set model.path.
# Planned, not measured, for 8 x 80 GB at 4,096 tokens: 73.0 GiB on each GPU, and 31 GiB on the host.
extends: glm5_lora.yaml
model:
  quantize: nf4
output:
  dir: runs/glm5_qlora
