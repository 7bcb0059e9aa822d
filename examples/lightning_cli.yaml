seed_everything: 0
trainer:
  max_epochs: 2
  default_root_dir: runs/lightning_cli
data:
  sampler:
    class_path: lsamplers.MPerClassSampler
    init_args:
      labels: targets
      m: 4
