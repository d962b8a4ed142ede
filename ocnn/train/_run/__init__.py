"""A training run: the loop, and the folder that it writes to."""

from ocnn.train._run.loop import main, train, trial_steps
