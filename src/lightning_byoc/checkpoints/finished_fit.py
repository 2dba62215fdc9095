"""A fit that had finished trains nothing, so its model must not pass for one of other code or data."""

from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.checkpoints.latest import LoadedCheckpoint
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.input_digests import CHANNEL, JOB, Digests
from lightning_byoc.sagemaker.job import Job

_NAMES_LISTED = 8


def gather_inputs(own: Digests, job: Job, ranks: DistContext) -> Digests:
    """Each host has its own files of a sharded channel. Every rank must call this."""
    hosts = ranks.gather(own)[:: ranks.per_host]
    inputs = {name: digest for host in hosts for name, digest in host.items()}
    for name in {f"{CHANNEL}'{name}'" for name, it in job.channels.items() if it.sharded} & inputs.keys():
        parts = [host[name] for host in hosts]
        inputs[name] = None if None in parts else sum(filter(None, parts))
    return inputs


def refusal_for(
    checkpoint: LoadedCheckpoint, fingerprint: Fingerprint, is_unfinished: bool
) -> JobError | None:
    """What to raise if the fit turns out to have nothing to train."""
    then, now = checkpoint.state["inputs"], fingerprint.inputs
    # SageMaker may restart a job after its last step, and a shared disk may have changed meanwhile.
    if is_unfinished and now[JOB] is not None and now[JOB] == then.get(JOB):
        return None
    known = [name for name in now.keys() - {JOB} if None not in (now[name], then.get(name))]
    changed = {name for name in known if now[name] != then[name]} | {*fingerprint.edited_code(checkpoint)}
    # An older format records no inputs at all.
    changed |= {name for name in then.keys() ^ now.keys() if name.startswith(CHANNEL) and then}
    if not changed:
        return None
    return JobError(
        f"training had finished, and since then {', '.join(sorted(changed)[:_NAMES_LISTED])} changed. "
        "Its model is not exported. Use an empty checkpoint folder, or train on with more epochs."
    )
