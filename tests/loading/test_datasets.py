import datasets
import pytest
import torch
from torch.utils import data

from lsamplers import MPerClassSampler, ResumableLoader, WeightedSampler


class Labelled(list):
    targets = property(list)


def classes(dataset, name="targets"):
    return ResumableLoader(dataset, sampler=MPerClassSampler(name, 1)).sampler.columns["labels"].tolist()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(data.Subset, (Labelled([0, 1, 2]), [0, 1, 2])), (data.ConcatDataset, ([Labelled([0, 1, 2])],))],
)
def test_a_subclass_may_define_the_column_itself(kind, arguments):
    assert classes(type("Own", (kind,), {"targets": property(lambda _: [1, 1, 0])})(*arguments)) == [1, 1, 0]


def test_a_missing_label_in_a_named_column_is_no_class():
    with pytest.raises(ValueError, match=r"labels\[1\] is NaN"):
        classes(Labelled(["a", float("nan"), "b"]))


def test_hugging_face_columns_keep_their_precision():
    table = datasets.Dataset.from_dict({"id": [1e8, 1e8 + 1], "weight": [0, 1e-50]})
    assert classes(table, "id") == [0, 1]
    assert list(ResumableLoader(table, sampler=WeightedSampler("weight")).sampler) == [1, 1]


def test_a_list_of_tensors_is_a_column():
    losses = list(torch.tensor([0, 2.0], dtype=torch.bfloat16, requires_grad=True))
    assert list(WeightedSampler(losses)) == [1, 1]
