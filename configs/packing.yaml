# Whole samples, packed into batches of at most 2,048 tokens.
sampler:
  type: packing
  lengths: lengths
  max_tokens: 2048
seed: 0
