# An IterableDataset cut into epochs of 1,000 items per rank.
sampler:
  type: stream
  epoch_size: 1000
batch_size: 32
seed: 0
