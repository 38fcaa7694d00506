# From here, this recipe continues the run in this folder. For a new run, add output.dir=... after it.
model:
  path: /example/glm-4/model
  dtype: fp32
  quantize: null
  family: null
  chat_template: null
  thinking: true
  max_pixels: 1254400
  trust_remote_code: false
tune:
  language: lora
  projector: frozen
  vision: frozen
  router: frozen
lora:
  rank: 8
  alpha: 32.0
  dropout: 0.0
  targets: all-linear
  experts: false
  init_from: /example/glm-4/adapter
data:
  train: /example/pairs.jsonl
  eval: null
  eval_fraction: 0.0
  max_length: 4096
  overlong: turns
  supervise: all
  on_error: error
  packing: true
  feature_cache_gib: 20
  columns: {}
  roles: {}
  image_folder: null
  fetch_images: false
  format: auto
  encoding: null
  delimiter: null
  quotes: true
  document: line
train:
  objective: dpo
  beta: auto
  gamma: 0.5
  epochs: 3.0
  steps: 1
  batch_size: 16
  micro_batch_tokens: auto
  learning_rate: 0.005
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  max_grad_norm: 1.0
  activation_checkpointing: auto
  device_memory_gib: null
  eval_every: null
  eval_generate: false
  eval_max_new_tokens: 512
  best_metric: null
  patience: null
  seed: 0
deepspeed: zero3_offload.json
output:
  dir: /example/run
  save_every: 500
  keep: 2
  trackers: []
