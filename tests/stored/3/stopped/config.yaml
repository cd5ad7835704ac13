data:
  path: tests/stored/1/data
  crop: null
  label_fraction: 1.0
  train_fraction: 1.0
  least_share: 0.25
  shuffle_labels: false
  fingerprint: 208de059b6a24770
run:
  dir: stopped
  checkpoint_seconds: 60.0
  keep: 3
  report: false
  dry: false
task: classify
init: null
freeze: false
workers: 1
device: auto
precision: fp32
seed: 0
cluster:
  address: null
  min_workers: null
  wait_seconds: null
  retries: 3
  lease_seconds: 30.0
zero:
  stage: 1
train:
  steps: 12
  batch_size: 3
  accumulation: 1
  recompute: false
  optimizer: muon
  learning_rate: 0.005
  weight_decay: 0.05
  warmup: 0.03
  decay: 0.35
  log_every: 1
augment:
  rotation: 15.0
  zoom: 0.3
  shift: 0.1
  intensity: 0.4
  flip: false
  dropout: 0.25
  noise: 0.75
  modality_dropout: 0.2
model:
  stem_width: 2
  token_width: 4
  depth: 1
  backbone: null
  backbone_file: null
sen:
  utility: semantic
  rule: payoff
  k_start: 2
  start_depth: 1
  k_max: 8
  k_max_by_kind: {}
  kinds:
  - tokenizer
  - projection
  - gmlp
  - attention
  - decoder
  - head
  max_parameters: null
  max_flops: null
  max_memory: null
  validations: 30
  interval: 4
  patience: 3
  min_gain: 0.1
  cooldown: 2
  payoff: 0.1
  growth: 0.4
  growth_groups: 1
  prune_below: 0.1
  prune_tolerance: 0.005
  lambda_bg: 0.5
  utility_samples: 128
loss:
  kind: entropy
  band_mass: 0.25
  regions: 0.0
band:
  epsilon: 0.05
  epsilon_fp: null
  epsilon_fn: null
  delta: 0.1
  rule: class
  alpha: 0.1
  beta: 0.1
wandb:
  project: null
  group: null
  images: false
