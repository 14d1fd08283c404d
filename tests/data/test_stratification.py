from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from boxwright.data.stratification import assign_folds, select_held_out_groups

single_class_datasets = st.lists(st.integers(0, 5), min_size=3, max_size=60).map(
    lambda labels: {f"image{index}": {label} for index, label in enumerate(labels)}
)
datasets = st.lists(st.sets(st.integers(0, 5), max_size=3), min_size=3, max_size=60).map(
    lambda label_sets: {f"image{index}": labels for index, labels in enumerate(label_sets)}
)


def count_classes(classes_by_group, names):
    return Counter(label for name in names for label in classes_by_group[name])


@given(single_class_datasets)
def test_held_out_groups_contain_every_class_that_has_three_groups(classes_by_group):
    expected = {label for label, count in count_classes(classes_by_group, classes_by_group).items() if count >= 3}
    assert expected <= set(count_classes(classes_by_group, select_held_out_groups(classes_by_group, ())))


@given(datasets)
def test_training_groups_keep_every_class(classes_by_group):
    classes_by_group |= {"background": set()}  # One group can then be held out without taking a class along.
    training_groups = classes_by_group.keys() - select_held_out_groups(classes_by_group, ())
    assert set(count_classes(classes_by_group, training_groups)) == set().union(*classes_by_group.values())


@given(single_class_datasets)
def test_folds_divide_each_class_evenly(classes_by_group):
    folds = assign_folds(classes_by_group, (), 3)
    counts = [count_classes(classes_by_group, [name for name in folds if folds[name] == index]) for index in range(3)]
    for label in range(6):
        assert max(count[label] for count in counts) - min(count[label] for count in counts) <= 1


@given(datasets)
def test_no_fold_is_empty(classes_by_group):
    assert set(assign_folds(classes_by_group, (), 3).values()) == {0, 1, 2}


@given(datasets)
def test_excluded_group_is_in_no_fold(classes_by_group):
    assert assign_folds(classes_by_group, {"image0"}, 2).keys() == classes_by_group.keys() - {"image0"}
