"""A DataModule and its sampler chosen by `_target_`. Needs `hydra-core`.

python examples/hydra_app.py data.sampler.m=8
"""

import hydra
from digits import Classifier, fit
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="hydra_app", version_base=None)
def main(config: DictConfig) -> None:
    fit(Classifier(), hydra.utils.instantiate(config.data), "runs/hydra", config.epochs)


if __name__ == "__main__":
    main()
