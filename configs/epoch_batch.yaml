# Fifty batches an epoch, drawn with replacement.
sampler:
  type: epoch_batch
  batch_size: 32
  epoch_size: 50
seed: 0
