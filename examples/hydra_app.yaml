epochs: 2
data:
  _target_: lsamplers.ResumableDataModule
  train: {_target_: digits.Digits}
  val: {_target_: digits.Digits, train: false}
  batch_size: 32
  sampler:
    _target_: lsamplers.MPerClassSampler
    labels: targets
    m: 4
hydra:
  run:
    dir: runs/hydra
