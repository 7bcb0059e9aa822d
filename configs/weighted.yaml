# Classes balanced by inverse frequency. For per-sample weights, name a column under `weights` instead.
sampler:
  type: weighted
  labels: targets
  replacement: true
batch_size: 32
seed: 0
