"""One process of a torchrun: evaluates, predicts, trains and predicts, and notes what it read."""

import os
import sys
from pathlib import Path

import torch

from ocnn.cli import main
from ocnn.train import load_config, predict, train
from ocnn.train._prediction import labeller

if __name__ == "__main__":
    segmenter, scenes, objects, output, config, *overrides = sys.argv[1:]
    rank, read_scan = os.environ["RANK"], labeller.read_scan

    def noting(path, *args, **kwargs):
        with Path(output, f"read{rank}.txt").open("a") as notes:
            print(path, file=notes)
        return read_scan(path, *args, **kwargs)

    labeller.read_scan = noting
    main(["evaluate", segmenter, scenes, "-o", f"{output}/report", "--no-maps"])
    main(["predict", segmenter, scenes, "-o", f"{output}/copies", "--confidence", "--no-preview"])
    # Training leaves a process group of its own behind.
    task = train(load_config(config, overrides))
    report = predict(task.config.output, objects, f"{output}/table", distributed=True)
    torch.save({"scores": task.last_scores, "table": report.scores}, f"{output}/replica{rank}.pt")
