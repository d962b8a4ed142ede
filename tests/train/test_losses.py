import pytest
import torch

from ocnn.octree import merge_points
from ocnn.train import Segmentation
from ocnn.train._tasks.labelling import lovasz_softmax
from tests.train.support import configure


def by_definition(logits, truth):
    """The Lovász extension is the integral, over thresholds, of the loss of the errors above."""
    probabilities, truth = logits[truth >= 0].softmax(1), truth[truth >= 0]
    losses = []
    for index in truth.unique():
        members = truth == index
        errors = (probabilities[:, index] - members.double()).abs()
        levels = errors.sort().values
        wrong = errors >= levels[:, None]
        iou = (members & ~wrong).sum(1) / (members | wrong).sum(1).double()
        losses.append(((1 - iou) * levels.diff(prepend=levels.new_zeros(1))).sum())
    return torch.stack(losses).mean()


def test_the_lovasz_loss_and_its_gradient_follow_the_definition(device):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(300, 5, generator=generator).to(device).requires_grad_()
    # Some rows are ignored, and the last class does not occur.
    truth = torch.randint(-1, 4, (300,), generator=generator).to(device)
    got, expected = lovasz_softmax(logits, truth), by_definition(logits.double(), truth)
    torch.testing.assert_close(got, expected.float())
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)


def test_the_lovasz_loss_of_certain_predictions_is_one_less_the_miou():
    truth, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 1])
    assert lovasz_softmax(100 * torch.eye(2)[predicted], truth) == pytest.approx(1 / 3)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_without_labels_has_no_lovasz_loss(rows):
    assert lovasz_softmax(torch.zeros(rows, 2), torch.full((rows,), -1)) == 0


def test_the_lovasz_loss_is_added_with_its_weight(scenes):
    task = Segmentation(configure(scenes, "unused")).eval()
    batch = merge_points([task.datasets()[0][0]])
    plain, lovasz = task.loss(batch), lovasz_softmax(task(batch), batch.labels.squeeze(1))
    task.config.train.lovasz_weight = 2
    torch.testing.assert_close(task.loss(batch), plain + 2 * lovasz)
