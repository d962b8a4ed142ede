"""One process of a torchrun: trains, then saves what this replica ended with."""

import sys

import torch

from ocnn.train import load_config, train

if __name__ == "__main__":
    task = train(load_config(sys.argv[1], sys.argv[2:]))
    outcome = {"weights": task.state_dict(), "scores": task.last_scores}
    torch.save(outcome, f"{task.config.output}/replica{task.global_rank}.pt")
