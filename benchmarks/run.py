"""Time every feature beside its peer, and print a Markdown table for each group. Linux only, for the memory figures."""

import argparse
import logging
import warnings
from pathlib import Path

import cluster
import costs
import large_runs
import loading
import sampling
import torch
import training
from harness import Result, measure

GROUPS = {
    group.__name__: group
    for group in (
        sampling.shuffling,
        sampling.sharding,
        sampling.weighting,
        sampling.classes,
        sampling.mixing,
        sampling.bucketing,
        large_runs.shards,
        large_runs.packing,
        sampling.scaling,
        loading.loaders,
        loading.resuming,
        training.training,
        costs.costs,
    )
}


def plot_resuming(results: list[Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for side, label in enumerate(("lsamplers", "StatefulDataLoader")):
        points = [
            (size, each) for size, each in zip(loading.RESUME_SIZES, results, strict=False) if side < len(each.times)
        ]
        sizes = [size for size, _ in points]
        left.loglog(sizes, [1000 * each.times[side] for _, each in points], "o-", label=label)
        right.semilogx(sizes, [each.peaks[side] for _, each in points], "o-", label=label)
    left.set(xlabel="samples", ylabel="ms to the first batch")
    right.set(xlabel="samples", ylabel="peak memory (MB)")
    left.legend()
    figure.suptitle("Resuming in the middle of an epoch")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}, cluster (default: all)")
    parser.add_argument("--data", type=Path, help="a folder of *counts.txt and *lengths.txt files, one integer a line")
    parser.add_argument("--plot", type=Path, help="where to draw resume time and memory")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)  # for both sides; a thread pool would not survive the forks
    missed = 0
    for name in options.groups or [*GROUPS, "cluster"]:
        if name == "cluster":  # it counts as well as times, in a table of its own
            missed += cluster.report()
            continue
        print(f"\n### {name.capitalize()}\n\n| work | lsamplers | peer | ratio | target |\n|---|---|---|---|---|")
        results = []
        for case in GROUPS[name](options.data):
            results.append(measure(case))
            print(results[-1].row(), flush=True)
        missed += sum(result.missed for result in results)
        if name == "resuming" and options.plot:
            plot_resuming(results, options.plot)
    print(f"\n{missed} target(s) missed")


if __name__ == "__main__":
    main()
