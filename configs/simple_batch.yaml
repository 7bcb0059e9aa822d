# Two shuffled passes an epoch, whole batches only.
sampler:
  type: simple_batch
  batch_size: 32
  nr_repeat: 2
seed: 0
