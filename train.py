"""A Lightning training job on SageMaker, from the first process of a host to the exported model.

SageMaker runs this file on every instance of a job, as `docker run IMAGE train`. `byoc train` and
`byoc rehearse` run it too. An edit here also takes effect when you send the file as an SDK entry point.
"""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

if __name__ == "__main__":
    # As a container's first process, Python would drop a SIGTERM that came during the imports below.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

from lightning_byoc.launch.command_errors import errors_as_messages
from lightning_byoc.launch.environment import fabric_variables, network_interface, threads_per_worker
from lightning_byoc.launch.supervisor import Supervisor
from lightning_byoc.sagemaker.cluster import find_root, parse_cluster, read_config
from lightning_byoc.worker import Outcome, Worker


def train(arguments: Sequence[str]) -> int:
    """Run once on each host. This process never imports torch, so it can report a worker's crash."""
    # Leaving this block waits for the whole job. If any host fails, every host reports that cause.
    with Supervisor(arguments) as supervisor:
        # SageMaker names the hosts in this file. A laptop has no such file, and is the only host.
        resources = read_config(find_root(), "resourceconfig.json")

        # Check the hyperparameters and the channels, count the GPUs, and wait for the other hosts.
        plan = supervisor.prepare(parse_cluster(resources))
        cluster = plan.job.cluster

        # torch.distributed finds the other ranks through these variables.
        os.environ["MASTER_ADDR"] = cluster.master_address
        os.environ["MASTER_PORT"] = str(cluster.port)
        os.environ["NODE_RANK"] = os.environ["GROUP_RANK"] = str(cluster.node_rank)
        os.environ["WORLD_SIZE"] = str(cluster.num_nodes * plan.processes)
        os.environ["LOCAL_WORLD_SIZE"] = str(plan.processes)

        # NCCL must use the network that reaches the other hosts. The job's own environment wins here.
        interface = network_interface(cluster.interface, supervisor.local_address)
        defaults = {
            "NCCL_SOCKET_IFNAME": interface,
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_DEBUG": "WARN",
            "OMP_NUM_THREADS": str(threads_per_worker(cluster, plan.processes, supervisor.local_address)),
            **fabric_variables(),  # EFA, where the instance and the image both have it
        }
        os.environ.update({name: value for name, value in defaults.items() if not os.environ.get(name)})

        # Start one worker for each GPU. `plan.work` is set if this host does something other than fit.
        for local_rank in range(plan.processes):
            rank = cluster.node_rank * plan.processes + local_rank
            supervisor.start_worker(plan.work or fit, rank, local_rank)

    # 0 once the model is written, 143 after a clean stop, or 1 with the cause in output/failure.
    return supervisor.exit_status


def fit(worker: Worker) -> Outcome:
    """Run once in each worker."""
    import torch
    from lightning import Trainer
    from lightning.pytorch.strategies import DDPStrategy

    from lightning_byoc.checkpoints.manager import Stopped
    from lightning_byoc.frontends.recipe import resolve_recipe
    from lightning_byoc.frontends.trainer import progress_bar, trainer_options
    from lightning_byoc.inference.export import ModelExport
    from lightning_byoc.runtime.device import accelerator
    from lightning_byoc.training.attach import attach
    from lightning_byoc.training.process import set_up_process

    ranks = set_up_process(worker)
    ranks.init_process_group(worker)  # the rendezvous at MASTER_ADDR
    if worker.on_gpus:
        torch.set_float32_matmul_precision("high")  # TF32, on the GPUs that have it

    # A recipe is a file with a LightningModule and a LightningDataModule. Hyperparameters become
    # the arguments of their constructors.
    recipe = resolve_recipe(worker.job)
    model, data = recipe.build()
    ranks.print(f"Recipe {recipe.settings.recipe}, with {recipe.shown or 'its defaults'}.")

    trainer = Trainer(
        accelerator=accelerator(worker.on_gpus),
        devices=ranks.per_host,
        num_nodes=worker.job.cluster.num_nodes,
        strategy=DDPStrategy(find_unused_parameters=recipe.settings.find_unused_parameters),
        callbacks=[*progress_bar(worker.job)],
        **trainer_options(recipe, worker),  # max_epochs, precision, and every trainer.NAME hyperparameter
    )
    # From here on the Trainer shares its data among the ranks, saves checkpoints, resumes from the
    # latest one, prints metric lines, and raises Stopped when SageMaker asks the job to stop.
    run = attach(trainer, worker, ranks, recipe.fingerprint())

    with suppress(Stopped):
        trainer.fit(model, datamodule=data)

    # The best weights go to /opt/ml/model, even after a stop. The test then scores those weights.
    export = ModelExport(run, recipe)
    export.write()
    if recipe.has_test and not run.stopped:
        with suppress(Stopped):
            trainer.test(model, datamodule=data, verbose=False)
    export.finish()
    return run.outcome


if __name__ == "__main__":
    words = sys.argv[1:]
    if words[:1] == ["serve"]:  # an endpoint runs `docker run IMAGE serve`
        with errors_as_messages("serve"):
            from lightning_byoc.serving.serve import serve

            sys.exit(serve(words[1:]))
    # SDK v3's local mode passes no argument at all.
    sys.exit(train(words[1:] if words[:1] == ["train"] else words))
