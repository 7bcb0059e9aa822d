"""From what a DataModule returns to the loaders that the Trainer gets."""

import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lsamplers import ranks
from lsamplers.errors import flag, one_of
from lsamplers.loading.adoption import Surroundings, adopt, given_sampler, loader_arguments, splits_itself, unshuffled
from lsamplers.loading.evaluation import EvaluationLoader
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.translation import splits_by_rank
from lsamplers.loading.workers import FETCH_OPTIONS
from lsamplers.permutation import derive_key
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.basic import SequentialSampler
from lsamplers.samplers.wrapped import length_of
from lsamplers.seeding import own_seed
from lsamplers.trainer.structure import map_loaders


def adopt_all(datamodule: Any, returned: Any, around: Surroundings) -> tuple[Any, dict[str, ResumableLoader]]:
    """The same structure with resumable loaders in it, and those by name."""
    unmanaged = datamodule.unmanaged_loaders
    unmanaged = {str(name) for name in ([unmanaged] if isinstance(unmanaged, str | int) else unmanaged)}
    options = {name: flag(name, getattr(datamodule, name)) for name in ("pad", "replay_rng", "trust_stream_state")}
    on_mismatch = one_of("on_mismatch", datamodule.on_mismatch, "error", "restart")
    found: dict[str, ResumableLoader] = {}
    passed: set[str] = set()

    def convert(name: str, loader: Any) -> Any:
        if name in unmanaged:
            passed.add(name)
            return loader
        if isinstance(loader, ResumableLoader):
            loader = _kept(loader, around, **options)
        else:
            _require_adoptable(name, loader)
            loader = adopt(loader, around, **options)
        if on_mismatch != "error":
            loader.on_mismatch = on_mismatch
        if twin := next((other for other, each in found.items() if each.reader.sampler is loader.reader.sampler), None):
            raise ValueError(f"Loaders {twin!r} and {name!r} share one sampler, and so one cursor. Give each its own.")
        found[name] = loader
        return loader

    if "train" in unmanaged and not (isinstance(returned, dict) and "train" in returned):
        return returned, {}
    structure = map_loaders(convert, returned, "train")
    if unmanaged - passed:
        raise ValueError(
            f"unmanaged_loaders names {sorted(unmanaged - passed)}, but the loaders are {[*found, *passed]}."
        )
    return structure, found


def _require_adoptable(name: str, loader: Any) -> None:
    try:
        loader_arguments(loader)
    except ValueError as error:
        raise ValueError(
            f"Loader {name!r} cannot be made resumable. {error} Return a plain DataLoader, or set "
            f"unmanaged_loaders = [{name!r}] to pass it through without exact resume."
        ) from None


def _kept(
    loader: ResumableLoader, around: Surroundings, pad: bool, replay_rng: bool, trust_stream_state: bool
) -> ResumableLoader:
    """The user's own loader. An option of the mixin applies to it where that option is not at its default."""
    batches = loader.batch_sampler
    if around.overfitting and batches is not None and not isinstance(loader.sampler, SequentialSampler):
        arguments = {name: getattr(loader, name) for name in (*FETCH_OPTIONS, "dataset", "drop_last")}
        loader = ResumableLoader(
            **unshuffled({**arguments, "batch_sampler": batches}), seed=loader.seed, pad=batches.pad
        )
    if loader.batch_sampler is not None:
        loader.batch_sampler.pad &= pad
    loader.reader.replay_rng &= replay_rng
    loader.trust_stream_state = trust_stream_state
    return loader


def seed_loaders(loaders: dict[str, ResumableLoader], run_seeds: list[int], agree: bool = True) -> None:
    """Give each loader seeds of its own, so that two datasets of one size are not paired."""
    generators: list[torch.Generator] = []
    for name, loader in loaders.items():
        reader, generator = loader.reader, loader.generator
        run_seed = own_seed(run_seeds, ranks.process_rank()) if reader.per_rank else run_seeds[0]
        order_seed = derive_key(run_seed, "order", "" if loader.shuffled_by_lightning else name)
        if isinstance(generator, torch.Generator) and not loader.shuffled_by_lightning:
            # Equal generators pair two loaders, as in torch. One generator used twice does not.
            order_seed = derive_key(generator.initial_seed(), sum(each is generator for each in generators))
            order_seed = order_seed if reader.per_rank or not agree else ranks.from_first(order_seed)
            generators.append(generator)
        reader.sampler.suggest_seed(order_seed)
        if loader.seed is None:
            reader.fetch_seed = derive_key(run_seed, "fetch", name)


def evaluation_loaders(
    datamodule: Any, returned: Any, around: Surroundings, hook: str, equal_steps: bool, seed: int | None
) -> Any:
    """`seed` is the run's during a fit, whose validations must come out the same after a resume."""
    exact = flag("exact_eval", datamodule.exact_eval)
    padded: list[str] = []

    def convert(name: str, loader: Any) -> Any:
        resumable = loader if isinstance(loader, ResumableLoader) else _adopt_for_evaluation(loader, around, exact)
        if resumable is None:
            return loader
        resumable.place_under_trainer(around.rank, around.world_size)
        reader = resumable.reader
        if seed is not None:
            reader.sampler.suggest_seed(derive_key(seed, name))
            reader.replay_rng |= datamodule.replay_rng and resumable.persistent_workers
        elif not reader.per_rank:
            reader.sampler.suggest_seed(ranks.from_first(reader.sampler.seed))
        result = EvaluationLoader(resumable, exact, equal_steps)
        if result.has_padding():
            padded.append(name)
        return result

    structure = map_loaders(convert, returned, hook.removesuffix("_dataloader"))
    if padded and ranks.process_rank() == 0:
        warnings.warn(
            f"{hook}() {padded} cannot give all {around.world_size} ranks a sample in every step, so some get a filler "
            "batch. Leave it out of your metrics while the loader's is_padding is true.",
            stacklevel=2,
        )
    return structure


def _adopt_for_evaluation(loader: Any, around: Surroundings, exact: bool) -> ResumableLoader | None:
    if (
        not isinstance(loader, DataLoader)
        or isinstance(loader.dataset, IterableDataset)
        or not length_of(loader.dataset)
    ):
        return None
    # A sampler of ours has a cursor, which the sanity check would leave in the middle.
    ours = any(isinstance(part, ResumableSampler) for part in (loader.sampler, loader.batch_sampler))
    if not (exact or ours):
        return None
    arguments = loader_arguments(loader)
    sampler = given_sampler(arguments)
    foreign = not ours and type(sampler) is not torch.utils.data.DistributedSampler
    if around.world_size > 1 and foreign and (splits_itself(sampler, around) or splits_by_rank(sampler)):
        return None
    return ResumableLoader(**(unshuffled(arguments) if around.overfitting else arguments), replay_rng=False)
