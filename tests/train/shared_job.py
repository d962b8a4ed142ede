"""One process of a torchrun: evaluates, predicts, trains and predicts, and notes what it read."""

import os
import sys
from pathlib import Path

import torch

from ocnn.cli import main
from ocnn.train import load_config, predict, train
from ocnn.train._config import processes
from ocnn.train._prediction.batch import Progress

if __name__ == "__main__":
    segmenter, scenes, objects, survey, output, config, *overrides = sys.argv[1:]
    rank, expect = os.environ["RANK"], Progress.expect

    def noting(progress, path, points):
        with Path(output, f"read{rank}.txt").open("a") as notes:
            print(path, file=notes)
        return expect(progress, path, points)

    def noting_prefix(*args, new_prefix=processes._new_prefix):
        prefixes.append(new_prefix(*args))
        return prefixes[-1]

    Progress.expect, processes._new_prefix, prefixes = noting, noting_prefix, []
    main(["evaluate", segmenter, scenes, "-o", f"{output}/report", "--no-maps"])
    main(["predict", segmenter, scenes, "-o", f"{output}/copies", "--confidence", "--no-preview"])
    Progress.expect = expect
    main(["predict", segmenter, survey, "-o", f"{output}/survey", "--confidence", "--no-preview"])
    Progress.expect = noting
    # Training leaves a process group of its own behind.
    task = train(load_config(config, overrides))
    report = predict(
        task.config.output, objects, f"{output}/table", probabilities=True, distributed=True
    )
    outcome = {"scores": task.last_scores, "table": report.scores, "prefixes": prefixes}
    torch.save(outcome, f"{output}/replica{rank}.pt")
