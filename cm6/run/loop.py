"""The training loop."""

from cm6.run.checkpointer import Checkpointer
from cm6.run.reporter import Reporter
from cm6.run.stopping import Stop, StopVotes
from cm6.run.trainer import Trainer


def train(trainer: Trainer, reporter: Reporter, checkpointer: Checkpointer, votes: StopVotes) -> Stop:
    checkpointer.start()
    votes.cast()
    decision = votes.decide()
    with trainer.batches() as batches:
        while decision.stop is None:
            trainer.advance(reporter.speedometer.next_of(batches), midway=votes.cast)
            checkpointer.after_step()
            reporter.after_step()
            checkpointer.check_saves()
            decision = votes.decide()
            if decision.stop is None:
                if decision.save:
                    checkpointer.save()
                reporter.tell()
    checkpointer.stop(decision.stop)
    return decision.stop
