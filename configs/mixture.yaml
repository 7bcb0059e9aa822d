# The two parts of a ConcatDataset, three to one.
sampler:
  type: mixture
  weights: [0.75, 0.25]
  epoch_size: 1000
batch_size: 32
seed: 0
