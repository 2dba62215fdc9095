"""`strategy=pipeline`: neighbouring ranks each hold one stage of the model, and pass microbatches along."""

from dataclasses import asdict
from typing import Any

from lightning_byoc.extensions.pipeline.options import PipelineOptions
from lightning_byoc.runtime.extension import Extension, MakeStrategy
from lightning_byoc.sagemaker.distribution import mp_parameters
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings, read_fields
from lightning_byoc.sagemaker.values import as_text

# The settings of SageMaker's retired model-parallel library that mean the same here, with its defaults.
_MP_DEFAULTS = {"partitions": 1, "microbatches": 1, "pipeline": "interleaved"}


class Pipeline(Extension):
    strategy = "pipeline"
    title = "a PyTorch pipeline"

    def hyperparameters(self, settings: Settings) -> dict[str, Any]:
        return asdict(read_fields(PipelineOptions, settings.given))

    def defaults(self, job: Job) -> dict[str, str]:
        asked = mp_parameters(job)
        if "partitions" not in asked:
            return {}
        if asked.get("pipeline") == "_only_forward":
            del asked["pipeline"]
        options = {key: as_text(asked.get(key, default)) for key, default in _MP_DEFAULTS.items()}
        return {"strategy": "pipeline"} | options

    def check_job(self, job: Job, settings: Settings, processes: int | None) -> None:
        hosts, stages = len(job.cluster.training_hosts), PipelineOptions.in_effect(settings).partitions
        if processes is None:
            return
        if remainder := (ranks := hosts * processes) % stages:
            fewer = ranks - remainder
            counts = " or ".join(str(count) for count in (fewer, fewer + stages) if count)
            divisors = [count for count in range(1, ranks + 1) if not ranks % count]
            raise JobError(
                f"partitions is {stages}, which does not divide {ranks} rank(s): {hosts} host(s) x "
                f"{processes} process(es). Use {counts} ranks, or partitions of {divisors}."
            )
        if processes % stages and any(channel.sharded for channel in job.channels.values()):
            raise JobError(
                f"a pipeline's {stages} partitions need the same batch, so with a ShardedByS3Key channel "
                f"they must be on one host, and a host runs {processes} process(es). Use FullyReplicated."
            )

    def check_model(self, settings: Settings, model_class: type, batch_size: Any = None) -> None:
        options = PipelineOptions.in_effect(settings)
        if options.partitions == 1:
            return
        if not hasattr(model_class, "pipeline_stages"):
            raise JobError(
                f"strategy=pipeline needs a pipeline_stages method on {model_class.__name__}, which "
                "returns its layers in order. strategy=fsdp needs none."
            )
        if settings.precision in ("16-mixed", "16") or settings.compile:
            refused = "compile=true" if settings.compile else "16-mixed precision. bf16-mixed works"
            raise JobError(f"strategy=pipeline cannot be used with {refused}.")
        if settings.collectives_in_steps:
            raise JobError(
                "strategy=pipeline ends a step on its last stage alone, so steps can hold no collective."
            )
        if isinstance(batch_size, int):
            options.check_batch_size(batch_size)

    def strategy_class(self, settings: Settings, world: int) -> MakeStrategy | None:
        from lightning_byoc.extensions.pipeline.strategy import PipelineStrategy

        return PipelineStrategy if PipelineOptions.in_effect(settings).partitions > 1 else None


EXTENSION = Pipeline
