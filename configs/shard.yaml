# The parts of a ConcatDataset are shards, of which about 16 are open at a time over all ranks.
sampler:
  type: shard
  window: 16
batch_size: 32
seed: 0
