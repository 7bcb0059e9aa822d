# The samples in order.
sampler:
  type: sequential
batch_size: 32
