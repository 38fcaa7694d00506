# deepspeed finetune/train.py --recipe glm_ocr_lora.yaml data.train=train.jsonl
#
# LoRA on the decoder of GLM-OCR. The high model.max_pixels keeps small print on a page readable.
# Planned, not measured, for 1 x 8 GB at 4,096 tokens: 5.1 GiB on each GPU, and 4 GiB on the host.
model:
  path: zai-org/GLM-OCR
  max_pixels: 2508800
tune:
  language: lora
  projector: frozen
  vision: frozen
lora:
  rank: 8
  alpha: 32
  targets: all-linear
data:
  train: data/train.jsonl
  max_length: 8192
train:
  epochs: 3
  batch_size: 16
  learning_rate: 1e-4
deepspeed: zero3_offload.json
output:
  dir: runs/glm_ocr_lora
