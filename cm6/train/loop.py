"""The training loop."""

from cm6.train.keeper import Keeper
from cm6.train.observer import Observer
from cm6.train.training import Training
from cm6.train.votes import Stop, Votes


def train(training: Training, observer: Observer, keeper: Keeper, votes: Votes) -> Stop:
    keeper.start()
    votes.cast()
    decision = votes.decide()
    with training.batches() as batches:
        while decision.stop is None:
            training.advance(observer.pace.next_of(batches), midway=votes.cast)
            keeper.after_step()
            observer.after_step()
            keeper.check_saves()
            decision = votes.decide()
            if decision.stop is None:
                if decision.save:
                    keeper.save()
                observer.tell()
    keeper.stop(decision.stop)
    return decision.stop
