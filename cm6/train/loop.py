"""The training loop."""

from cm6.train.observer import Observer
from cm6.train.recorder import Recorder
from cm6.train.training import Training
from cm6.train.votes import Votes


def train(training: Training, observer: Observer, recorder: Recorder, votes: Votes) -> None:
    recorder.start()
    decision = votes.decide()
    with training.batches() as batches:
        while decision.stop is None:
            training.advance(observer.pace.next_of(batches), midway=votes.cast)
            recorder.after_step()
            observer.after_step()
            recorder.check_saves()
            decision = votes.decide()
            if decision.save and decision.stop is None:
                recorder.save()
    recorder.stop(decision.stop)
