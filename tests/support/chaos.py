"""One job on three hosts, interrupted again and again at seeded random moments."""

import itertools
import random
import signal
import time

from support import RECIPES
from support.jobs import Job, assert_same_result, fault

HOSTS, STEPS_PER_EPOCH = 3, 17
MOMENTS = ("start-up", "training", "validation", "mid-save", "export")
_HOOKS = {"training": "train_batch_start", "validation": "validation_batch_start", "export": "export"}


def _hyperparameters(strategy, epochs):
    return {
        "recipe": RECIPES / "training_cases.py",
        # Lightning's weight averaging cannot copy a sharded model.
        "model-class": "AveragedAndUnfrozen" if strategy == "ddp" else "Unfrozen",
        "strategy": strategy,
        "data-class": "Data",
        "epochs": epochs,
        "samples": 200,
        "batch-size": 4,
        "optimizer": "adam",
        "learning-rate": 0.01,
        "scheduler": "epoch",
        "dropout": 0.2,
        "noise": 0.1,
        "batch-norm": True,
        "num-workers": 1,
        "checkpoint-every-steps": 5,
    }


def run_chaos(folder, interruptions, seed, say=print, strategy="ddp"):
    """Fails unless every interruption strikes, and the result is that of an undisturbed run."""
    dice, numbers, made = random.Random(seed), itertools.count(), []
    exports = max(1, interruptions // 10)
    moments = [MOMENTS[number % 4] for number in range(interruptions - exports)]
    dice.shuffle(moments)
    hyperparameters = _hyperparameters(strategy, len(moments) + 1)

    def job(*arguments, **keywords):
        made.append(Job(folder / f"job-{next(numbers)}", *arguments, **keywords))
        return made[-1]

    try:
        reference = job(hyperparameters, HOSTS).succeed()
        attempt = job(hyperparameters, HOSTS)
        for number, moment in enumerate([*moments, *["export"] * exports]):
            step = number * STEPS_PER_EPOCH + dice.randrange(STEPS_PER_EPOCH) if moment != "export" else 0
            how = _interrupt(attempt, moment, step, dice)
            say(
                f"{number + 1:3} {moment:10} {how:32} exit statuses {[host.status for host in attempt.hosts]}"
            )
            attempt = attempt.restarted(job)
        assert_same_result(attempt.succeed(), reference)
    finally:
        for attempt in made:
            attempt.kill()


def run_worker_kills(folder, kills, seed, strategy="ddp"):
    """The same job, whose workers are killed from outside at seeded random times."""
    dice, steps = random.Random(seed), 2 * STEPS_PER_EPOCH
    hyperparameters = _hyperparameters(strategy, 2 * kills + 1)
    # With this time-out, a worker that hangs is named in the log before the test gives up.
    hyperparameters |= {"worker-restarts": kills, "stall-timeout": 120}
    reference, job = (Job(folder / name, hyperparameters, HOSTS) for name in ("calm", "killed"))
    try:
        reference.succeed()
        job.start()
        for number in range(kills):
            step = number * steps + dice.randrange(1, steps // 2)
            job.run_until(lambda step=step: any(it[1] >= step for it in job.seen("train") if it[1:]))
            time.sleep(dice.uniform(0, 0.02))
            dice.choice(job.hosts).workers()[0].kill()
            job.run_until(lambda number=number: job.log.count("step(s) were lost") > number)
        assert job.wait() == [0] * HOSTS
        assert job.hosts[0].log.count("the worker was killed by SIGKILL") == kills
        assert_same_result(job, reference)
    finally:
        job.kill()
        reference.kill()


def _interrupt(attempt, moment, step, dice):
    rank, action = dice.randrange(HOSTS), dice.choice(["die", "die", "stop", "sigkill"])
    if moment == "start-up":
        seconds = dice.uniform(0.05, 0.6)
        # However fast the machine is, the job goes no further than its first step.
        attempt.variables |= fault("hang")
        attempt.start()
        time.sleep(seconds)
        attempt.kill()
        assert attempt.wait() == [-signal.SIGKILL] * HOSTS
        return f"all killed after {seconds:.2f} s"
    if moment == "mid-save":
        action = "die"
    # Rank 0 alone saves and exports.
    rank = rank if moment in ("training", "validation") else 0
    attempt.variables |= fault(action, _HOOKS.get(moment, "save"), step, rank)
    statuses = attempt.start().wait()
    assert {
        "die": statuses[rank] == -signal.SIGKILL,
        "stop": set(statuses) == {143},
        "sigkill": "SIGKILL" in attempt.log,
    }[action]
    assert 0 not in statuses
    assert moment != "mid-save" or any(attempt.hosts[0].checkpoints.glob("checkpoint-*.sagemaker-ignore"))
    return f"{action} on rank {rank} from step {step}"
