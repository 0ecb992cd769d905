import pytest

from neuraltypes import AxisKind, AxisKindAbstract, AxisType, NeuralType


class GraphAxis(AxisKindAbstract):
    Node = 0
    Edge = 1


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["B", "b", "N", "batch", " Batch "], AxisKind.Batch),
        (["T", "time", "T_text", "t_audio"], AxisKind.Time),
        (["D", "C", "channel"], AxisKind.Dimension),
        (["W", "width"], AxisKind.Width),
        (["H", "height"], AxisKind.Height),
        (["S", "singleton"], AxisKind.Singleton),
        (["seq", "sequence"], AxisKind.Sequence),
        (["flowgroup"], AxisKind.FlowGroup),
        (["any", "ANY"], AxisKind.Any),
    ],
)
def test_labels_name_nemos_kinds(labels, kind):
    assert {AxisKind.from_str(label) for label in labels} == {kind}
    assert {NeuralType((label,)).axes[0].kind for label in labels} == {kind}


@pytest.mark.parametrize("label", ["Q", "", "T_", "BT"])
def test_an_unknown_label_is_refused(label):
    with pytest.raises(ValueError, match=repr(label)):
        AxisKind.from_str(label)


def test_channel_is_another_name_for_dimension():
    assert AxisKind.Channel is AxisKind.Dimension


@pytest.mark.parametrize(
    ("axis", "text"),
    [
        (AxisType(AxisKind.Batch), "batch"),
        (AxisType(AxisKind.Dimension, 80), "dimension:80"),
        (AxisType(AxisKind.Time, is_list=True), "time_listdim"),
    ],
)
def test_an_axis_prints_as_in_nemo(axis, text):
    assert repr(axis) == text


def test_axes_are_equal_by_value():
    axes = [
        AxisType(AxisKind.Batch),
        AxisType(AxisKind.Batch, size=3),
        AxisType(AxisKind.Batch, is_list=True),
        AxisType(GraphAxis.Node),
    ]
    twins = [AxisType(axis.kind, axis.size, axis.is_list) for axis in axes]
    assert axes == twins
    assert len({*axes, *twins}) == len(axes)


def test_an_axis_is_immutable():
    with pytest.raises(AttributeError):
        AxisType(AxisKind.Batch).size = 3


def test_a_list_axis_has_no_size():
    with pytest.raises(ValueError, match="list"):
        AxisType(AxisKind.Batch, size=3, is_list=True)
