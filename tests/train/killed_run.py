"""Trains, and is killed without warning in the middle of its second epoch."""

import os
import signal

from ocnn.train import Classification, main


class Doomed(Classification):
    def loss(self, batch):
        if self.global_step == 30:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(batch)


if __name__ == "__main__":
    main(Doomed)
