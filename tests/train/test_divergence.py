"""A network whose weights or scores are not finite is neither saved nor used."""

import pytest
import torch

from ocnn.train import Classification, Segmentation, load_task, predict, train
from tests.train.support import configure

both_tasks = pytest.mark.parametrize(
    ("base", "data", "trained"),
    [(Segmentation, "scenes", "segmenter"), (Classification, "objects", "classifier")],
)


def blow_up(tensors, value):
    for tensor in tensors:
        if tensor.dim() > 1:
            tensor.data.copy_(tensor.sign() * value)


@both_tasks
@pytest.mark.parametrize("value", [torch.nan, 1e30])
@pytest.mark.parametrize("val", ["val", "[]"])
def test_a_last_step_that_diverges_is_not_saved(base, data, trained, value, val, tmp_path, request):
    class Diverging(base):
        def on_train_batch_end(self, *args):
            if self.current_epoch == 1:
                blow_up(self.parameters(), value)

    overrides = "train.samples_per_epoch=1", f"data.val={val}"
    with pytest.raises(FloatingPointError, match=r"not finite.*optimizer\.lr"):
        train(configure(request.getfixturevalue(data), tmp_path, *overrides), Diverging)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1


@both_tasks
def test_a_diverged_checkpoint_labels_nothing(base, data, trained, tmp_path, request):
    stored = torch.load(f"{request.getfixturevalue(trained).config.output}/last.ckpt")
    source = next(request.getfixturevalue(data).rglob("val/*"))
    blow_up(stored["state_dict"].values(), 1e30)
    torch.save(stored, tmp_path / "huge.ckpt")
    report = predict(tmp_path / "huge.ckpt", [source], tmp_path / "out")
    assert not report.written and "scores are not finite" in report.failed[source]

    blow_up(stored["state_dict"].values(), torch.nan)
    torch.save(stored, tmp_path / "nan.ckpt")
    with pytest.raises(ValueError, match=r"nan\.ckpt has weights that are not finite"):
        load_task(tmp_path / "nan.ckpt")
