# Batches of similar length, each within 4,096 tokens after padding.
sampler:
  type: bucket
  lengths: lengths
  max_tokens: 4096
seed: 0
