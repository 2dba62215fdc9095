"""From a record to its answer, by the steps that `trainer.predict` takes."""
