"""The training loop."""

from cm6.config.settings import is_due
from cm6.train.recorder import Recorder
from cm6.train.training import Training
from cm6.train.votes import Votes


def train(training: Training, recorder: Recorder, votes: Votes) -> None:
    settings = training.setup.config.run
    recorder.start()
    stop = votes.decide().stop
    with training.batches() as batches:
        while stop is None:
            training.advance(next(batches))
            recorder.check_saves()
            decision = votes.decide()
            if stop := decision.stop:
                break
            if is_due(training.step, settings.log_every):
                recorder.report()
            if is_due(training.step, settings.validate_every):
                recorder.validate()
            if decision.save:
                recorder.save()
    recorder.stop(stop)
