import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ocnn.train import predict
from ocnn.train._prediction.batch import Progress
from ocnn.train._tasks import LabellingTask
from tests.train.support import intensity, scene, write_las, write_table


@pytest.fixture
def job(monkeypatch):
    """Runs `predict`, perhaps until it is interrupted, and notes the files that it reads."""

    def run(*arguments, stop_after=None, preview=False, **options):
        def expect(progress, path, points):
            run.read.append(path.name)
            real_expect(progress, path, points)

        def check_cloud(*args):
            if next(clouds) == stop_after:
                raise KeyboardInterrupt
            real_check(*args)

        run.read, clouds = [], itertools.count()
        monkeypatch.setattr(Progress, "expect", expect)
        monkeypatch.setattr(LabellingTask, "_check_cloud", check_cloud)
        if stop_after is None:
            return predict(*arguments, preview=preview, **options)
        with pytest.raises(KeyboardInterrupt):
            predict(*arguments, preview=preview, **options)

    real_expect, real_check = Progress.expect, LabellingTask._check_cloud
    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(("model", "data"), [("segmenter", "scenes"), ("classifier", "objects")])
def test_a_stopped_job_goes_on_to_the_results_of_a_whole_one(job, tmp_path, request, model, data):
    run = request.getfixturevalue(model).config.output
    files = sorted(request.getfixturevalue(data).glob("**/val/*"))
    whole = job(run, files, tmp_path / "whole")
    job(run, files, tmp_path / "out", stop_after=2)
    report = job(run, files, tmp_path / "out", resume=True)
    assert job.read == [path.name for path in files[2:]]
    assert (report.skipped, list(report.written)) == (tuple(files[:2]), files)
    assert report.scores == whole.scores != {}
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not (tmp_path / "whole" / ".progress").exists()


@pytest.mark.parametrize("change", ["input", "copy", "record", "checkpoint", "option", "other job"])
def test_a_result_is_kept_only_while_it_is_what_would_be_made(
    job, scenes, checkpoint, tmp_path, change
):
    (tmp_path / "in").mkdir()
    source, output = Path(shutil.copy(scenes / "val" / "2.laz", tmp_path / "in")), tmp_path / "out"
    arguments = shutil.copy(checkpoint, tmp_path), source, output
    job(*arguments, resume=True)
    assert job(*arguments, resume=True).skipped == (source,)
    if change == "input":
        # The name, the size and the date stay.
        before, content = source.stat(), bytearray(source.read_bytes())
        content[90] ^= 1
        source.write_bytes(content)
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "copy":
        (output / "2.laz").unlink()
    elif change == "record":
        next(output.glob(".progress/*")).write_text("[")
    elif change == "checkpoint":
        torch.save(torch.load(checkpoint) | {"epoch": 9}, arguments[0])
    elif change == "other job":
        job(*arguments, keep=[2])
    job(*arguments, resume=True, confidence=change == "option")
    assert job.read == ["2.laz"]


def test_an_input_is_known_by_its_content_and_by_the_labels_beside_it(job, checkpoint, tmp_path):
    xyz, labels = scene(3)
    source = write_table(tmp_path / "in" / "a.txt", "x y z intensity", a=xyz, b=intensity())
    write_table(source.with_suffix(".labels"), labels=labels)
    arguments = checkpoint, source, tmp_path / "out"
    first = job(*arguments, resume=True)
    os.utime(source, (0, 0))
    assert job(*arguments, resume=True).skipped == (source,)
    write_table(source.with_suffix(".labels"), labels=labels[::-1])
    second = job(*arguments, resume=True)
    assert not second.skipped and second.scores["miou"] < first.scores["miou"]


def test_a_corrected_result_is_finished_but_another_file_in_its_place_is_not(
    job, scenes, checkpoint, tmp_path
):
    source = scenes / "val" / "2.laz"
    (result,) = job(checkpoint, source, tmp_path, resume=True).written.values()
    corrected = write_las(result, scene(2)[0], np.full(600, 9)).read_bytes()
    assert job(checkpoint, source, tmp_path, resume=True).skipped == (source,)
    assert result.read_bytes() == corrected
    write_las(result, *scene(5))
    assert "was changed" in job(checkpoint, source, tmp_path, resume=True).failed[source]
