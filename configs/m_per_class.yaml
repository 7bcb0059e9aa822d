# Eight classes with four samples each in every batch. `targets` is an attribute or column of the dataset.
sampler:
  type: m_per_class
  labels: targets
  m: 4
batch_size: 32
num_workers: 2
seed: 0
