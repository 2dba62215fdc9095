"""TensorBoard and MLflow get what metrics.csv gets."""

import pytest

from support import PROBE
from support.jobs import case, fault

pytestmark = pytest.mark.slow
SHORT = {"recipe": PROBE, "epochs": 3, "checkpoint-every-steps": 1}


def losses(job):
    return [(row["step"], pytest.approx(row["train_loss"], rel=1e-6)) for row in job.metrics[:-1]]


def test_tensorboard_is_written_by_one_host_where_the_job_says(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    made = job(SHORT, hosts=2)
    for host in made.hosts:
        host.write_config("tensorboardoutputconfig", {"LocalPath": "/opt/ml/output/tensorboard"})
    events = EventAccumulator(str(made.succeed().hosts[0].root / "output/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train_loss")] == losses(made)
    assert len(events.Scalars("test_loss")) == 1
    assert not any(made.hosts[1].root.rglob("events.*"))


def test_mlflow_keeps_one_run_across_a_restart(job, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    done = job(SHORT, hosts=2, variables=fault("die", step=6)).interrupt().restarted(job).succeed()
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("lightning-byoc").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train_loss")
    assert [(point.step, point.value) for point in history] == losses(done)
    assert (run.info.status, run.data.params["epochs"]) == ("FINISHED", "3")


def test_an_mlflow_server_that_is_not_there_fails_the_job_before_training(job):
    variables = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:9", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    assert "MLFLOW_TRACKING_URI cannot be used" in job(SHORT, variables=variables).fail()


def test_with_no_logger_given_tensorboard_gets_steps_and_images_and_survives_a_restart(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hyperparameters = case("LogsImages", epochs=3, checkpoint_every_steps=1) | {
        "trainer.log-every-n-steps": 1
    }
    done = job(hyperparameters, 2).succeed()
    events = EventAccumulator(str(done.data_dir / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("at")] == [
        (step, step) for step in range(12)
    ]
    assert events.Images("input")
    resumed = job(hyperparameters, 2, variables=fault("die", step=6)).interrupt().restarted(job).succeed()
    events = EventAccumulator(str(resumed.data_dir / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train_loss")] == losses(done)
