import pytest
import torch

from ocnn.train import Segmentation, load_task, train
from tests.train.support import as_version_1, configure

SHORT = ("train.samples_per_epoch=4", "train.epochs=3", "train.lovasz_weight=1")
DECAY = 0.7
AVERAGED = (*SHORT, f"train.ema_decay={DECAY}")


class Recording(Segmentation):
    def on_train_start(self):
        self.history, self.batches = [], []
        self.addresses = [tensor.data_ptr() for tensor in self.state_dict().values()]

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.history.append(flat(self))

    def on_train_batch_start(self, batch, index):
        self.batches.append(batch)


def flat(task):
    return torch.nn.utils.parameters_to_vector(task.parameters()).detach()


def running(task):
    return torch.cat([values for name, values in task.named_buffers() if "running" in name])


@pytest.fixture(scope="module")
def averaged(scenes, tmp_path_factory):
    return train(configure(scenes, tmp_path_factory.mktemp("run"), *AVERAGED), Recording)


def test_a_run_ends_with_the_average_of_the_steps_of_a_plain_run(scenes, averaged, tmp_path):
    steps = torch.stack(train(configure(scenes, tmp_path, *SHORT), Recording).history)
    shares = DECAY ** torch.arange(len(steps)).flip(0)
    torch.testing.assert_close(flat(averaged), shares @ steps / shares.sum())
    assert averaged.addresses == [tensor.data_ptr() for tensor in averaged.state_dict().values()]


def test_the_checkpoint_holds_the_model_that_was_validated(scenes, averaged):
    output = averaged.config.output
    loaded = load_task(f"{output}/last.ckpt", "cpu")
    torch.testing.assert_close(loaded.state_dict(), averaged.state_dict(), rtol=0, atol=0)
    assert train(configure(scenes, output, *AVERAGED)).last_scores == averaged.last_scores


def test_batch_norm_has_the_statistics_of_the_averaged_weights(averaged):
    task = load_task(f"{averaged.config.output}/last.ckpt", "cpu").train()
    statistics = []
    for batch in averaged.batches[-2:]:
        torch.optim.swa_utils.update_bn([batch], task)
        statistics.append(running(task))
    kept = 1 - task.model.conv1.bn.momentum
    expected = (kept * statistics[0] + statistics[1]) / (kept + 1)
    torch.testing.assert_close(running(averaged), expected)


def test_a_resumed_run_continues_the_weights_and_their_average(scenes, averaged, tmp_path):
    class Interrupted(Segmentation):
        def loss(self, batch):
            if self.current_epoch == 1:
                raise InterruptedError
            return super().loss(batch)

    with pytest.raises(InterruptedError):
        train(configure(scenes, tmp_path, *AVERAGED), Interrupted)
    rarely = "train.validate_every=3", "train.checkpoint_every=3"
    resumed = train(configure(scenes, tmp_path, *AVERAGED, *rarely))
    torch.testing.assert_close(resumed.state_dict(), averaged.state_dict(), rtol=0, atol=0)


def test_an_average_cannot_be_added_to_a_run_from_before_the_key(scenes, checkpoint, tmp_path):
    stored = torch.load(as_version_1(checkpoint, tmp_path / "last.ckpt"))
    del stored["ocnn"]["config"]["train"]["ema_decay"]
    torch.save(stored, tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match=r"train\.ema_decay was 0\.0, is 0\.9"):
        train(configure(scenes, tmp_path, "train.ema_decay=0.9"))
