# A new shuffle every epoch.
sampler:
  type: random
batch_size: 32
num_workers: 0
seed: 0
