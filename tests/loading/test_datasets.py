import datasets
import pandas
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


ROWS = [{"size": label, "meta": {"label": label}, "a.b": label} for label in (7, 5, 7)]


class Holder(list):
    def __init__(self, **attributes):
        super().__init__(range(3))
        vars(self).update(attributes)


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        *((rows, name) for rows in (ROWS, datasets.Dataset.from_list(ROWS)) for name in ("size", "meta.label", "a.b")),
        (data.Subset(ROWS[:2], [0, 1, 0]), "meta.label"),
        (data.ConcatDataset([ROWS[:1], ROWS[1:]]), "size"),
        (Holder(df=pandas.DataFrame(ROWS, index=[2, 0, 1])), "df.size"),
        (data.Subset(Holder(df=pandas.DataFrame(ROWS)), [2, 1, 0]), "df.a.b"),
        (Holder(inner=Holder(rows=ROWS)), "inner.rows.size"),
        (Holder(table={"y": [7, 5, 7]}), "table.y"),
        (Holder(table=datasets.Dataset.from_list(ROWS)), "table.size"),
    ],
)
def test_a_name_resolves_in_rows_and_along_a_dotted_path(dataset, name):
    assert classes(dataset, name) == [1, 0, 1]


def test_a_list_of_rows_may_have_the_column_as_an_attribute():
    rows = type("Rows", (list,), {"targets": [1, 0, 1]})(ROWS)
    assert classes(rows) == [1, 0, 1]


@pytest.mark.parametrize(
    ("dataset", "name", "message"),
    [
        ([*ROWS, {"other": 1}], "size", r"Row 3 has no column 'size'. It has \['other'\]"),
        (Holder(df=pandas.DataFrame(ROWS)), "df.label", r"DataFrame has no .* 'label'. It has \['size', 'meta'"),
        (Holder(df=pandas.DataFrame(ROWS[:2])), "df.size", "there are 3 samples"),
    ],
)
def test_a_name_that_does_not_resolve_says_what_there_is(dataset, name, message):
    with pytest.raises(ValueError, match=message):
        classes(dataset, name)
