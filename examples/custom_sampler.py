"""A sampler of your own says which index stands at which position. State, sharding and YAML come with the base."""

from digits import Classifier, Digits, fit

from lsamplers import Indices, ResumableDataModule, ResumableSampler, permute


class BlockSampler(ResumableSampler):
    """Shuffled blocks of neighbouring samples, for storage that is slow to seek. A last partial block is left out."""

    def __init__(self, size: int | None = None, *, block: int = 10, seed: int | None = None) -> None:
        self.block = block
        super().__init__(size, seed=seed)

    def epoch_length(self) -> int:
        return self.size // self.block * self.block

    def order(self, epoch: int, positions: Indices) -> Indices:
        blocks = permute(positions // self.block, self.size // self.block, self.key(epoch))
        return blocks * self.block + positions % self.block


if __name__ == "__main__":
    data = ResumableDataModule.from_config({"sampler": {"type": "block", "block": 4}, "batch_size": 32}, train=Digits())
    fit(Classifier(), data, "runs/custom_sampler", epochs=2)
