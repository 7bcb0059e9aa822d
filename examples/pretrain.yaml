# Three token files, mostly prose at first. The last third of the run anneals towards code and sums.
sampler:
  type: mixture
  names: [prose, code, sums]
  weights: [0.7, 0.2, 0.1]
  schedule:
    6400: [0.4, 0.3, 0.3]
    8000: [0.1, 0.4, 0.5]
  epoch_size: 9600
batch_size: 16
seed: 0
