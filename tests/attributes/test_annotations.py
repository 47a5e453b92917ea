from subcat_torch.attributes.annotations import read_annotation_task
from subcat_torch.data.layouts import read_joint_labels


def test_annotations_accept_any_editor_format(tmp_path):
    text = (
        "a/my  photo.jpg a b \r\n\r\nb\\x.png copy.PNG\tc\r\n./a/my  photo.jpg c\r\nc/e\u0301.png"
    )
    (tmp_path / "labels").write_bytes(text.encode("utf-8-sig"))
    assert read_joint_labels(tmp_path / "labels") == {
        "a/my  photo.jpg": ("a", "b", "c"),
        "b/x.png copy.PNG": ("c",),
        "c/é.png": (),
    }
    task = read_annotation_task(tmp_path / "labels", None)
    assert (task.words, task.keys.tolist()) == (["a", "b", "c"], [0, 1, 2])
    assert task.present.tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
