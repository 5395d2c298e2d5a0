"""Successive halving: each start takes some steps of EM, the weaker half is dropped, and so on."""

from typing import Any, NamedTuple, Self

from jaxhmm.fitting.runs import History, Run, block_size
from jaxhmm.hmm.baum_welch import Climb, begin, raised
from jaxhmm.hmm.climber import Climber
from jaxhmm.hmm.model import HMM

# A state with fewer expected visits or departures than this has none.
NEVER = 1e-3
_FINALISTS = 2


class Runner(NamedTuple):
    """One start's climb, and its values so far."""

    climb: Climb
    history: History

    def unfinished(self, goal: int) -> bool:
        """Whether it has taken fewer than `goal` steps, and can take more."""
        stopped = self.climb.converged or self.climb.failed or not self.history.room
        return bool(self.history.size <= goal and not stopped)

    def advanced(self, climber: Climber, goal: int) -> Self:
        """After one more block of steps toward `goal`."""
        count = min(block_size(climber.work), goal + 1 - self.history.size, self.history.room)
        climb, values = climber.advance(self.climb, count)
        return self._replace(climb=climb, history=self.history.extended(values))

    def standing(self, bonus: float = 0) -> tuple[bool, bool, bool, float]:
        """Higher is better. A collapsed state has a high likelihood, and no meaning."""
        climb = self.climb
        used = climb.visits.min() > NEVER
        return not climb.failed, not climb.collapsed.any(), used, float(climb.value) + bonus


def race(
    starts: list[HMM],
    heats: Climber,
    final: Climber,
    max_steps: int,
    tol: float,
    progress: bool | None,
    checkpoint: Any,
) -> Runner:
    """The winner, run to convergence. The `heats` may use a part of the `final`'s data."""

    def enter(hmm: HMM) -> Runner:
        return Runner(begin(hmm, tol, boost=True), History.empty(max_steps))

    sizes = [len(starts)]
    while sizes[-1] > _FINALISTS:
        sizes.append(max(sizes[-1] // 2, _FINALISTS))
    # Where steps are cheap, each start gets longer to show its worth.
    first = 16 if heats.work < 2**14 else 6
    goals = [min(round(first * 1.7**index), max_steps) for index in range(len(sizes) - 1)]
    rounds = zip(sizes, [*goals, max_steps], strict=True)
    turns = [(place, size, goal) for size, goal in rounds for place in range(size)]

    identity = starts, final.data, final.rules.prior, final.rules.stationary, tol
    with Run("Fitting", len(turns) + 1, progress, checkpoint, identity) as run:
        # The last place is kept for the winner's revival.
        runners, done = run.resume(([enter(hmm) for hmm in [*starts, starts[0]]], 0))
        for turn in range(int(done), len(turns) + 1):
            place, size, goal = turns[turn] if turn < len(turns) else (-1, 0, max_steps)
            while runners[place].unfinished(goal):
                runners[place] = runners[place].advanced(heats if size else final, goal)
                run.reach(turn, (runners, turn))
            if size and place == size - 1:
                runners[:size] = sorted(runners[:size], key=Runner.standing, reverse=True)
            if turn == len(turns) - 1:
                # EM is slow to bring back a start or a move that it gave up too early.
                runners[-1] = enter(raised(final.rules.model(runners[0].climb.best), 0.1, 1e-5))
    if heats is not final:
        return runners[-1]
    # A revival that gains nothing worth having leaves the winner its history.
    return max(runners[0], runners[-1], key=lambda one: one.standing(1e-3 * (one is runners[0])))
