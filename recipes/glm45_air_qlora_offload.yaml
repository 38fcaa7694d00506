# deepspeed finetune/train.py --recipe glm45_air_qlora_offload.yaml data.train=train.jsonl
#
# QLoRA on GLM-4.5-Air for a small GPU in a machine with 128 GiB. The experts stream in from the host.
# Planned, not measured, for 1 x 24 GB at 4,096 tokens: 20.3 GiB on each GPU, and 63 GiB on the host.
extends: glm45_air_qlora.yaml
deepspeed: zero3_offload_all.json
output:
  dir: runs/glm45_air_qlora_offload
