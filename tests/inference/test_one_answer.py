"""`trainer.predict` under stock Lightning, `task=predict` and the endpoint agree on each record."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from lightning_byoc.inference.prediction.inputs import parts_of
from support.exports import Project, assert_equal
from support.server import serving

RECORDS = torch.linspace(-1, 1, 12).view(3, 4).tolist()
HOOKS = """
class Model(Base):
    def on_after_batch_transfer(self, batch, _):
        x, y = batch
        return (x + 1 if self.trainer.training else x) / 2, y

    def predict_step(self, batch, batch_idx):
        x, _ = batch
        return {"dollars": self(x)[:, 0] * self.trainer.datamodule.price}

    def test_step(self, batch):
        self.log("error", (self(batch[0]) - batch[1]).abs().mean())

class Data(L.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def setup(self, stage):
        self.price = 1000 if stage == "fit" else self.price

    def on_before_batch_transfer(self, batch, _):
        return [batch[0] * 3, batch[1]]

    def train_dataloader(self):
        x = torch.tensor(json.loads((Path(folder_of(self.root)) / "records.json").read_text()))
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)

    test_dataloader = predict_dataloader = train_dataloader

def folder_of(root):
    return root["folder"] if isinstance(root, dict) else root

model, data, trainer = Model(), Data(ROOT), make_trainer()
trainer.fit(model, data)
if sys.argv[1:]:
    data.root = sys.argv[1]
    report([trainer.predict(model, data)[0]["dollars"], trainer.test(model, data, verbose=False)[0]["error"]])
"""
TRAINING = {"data/records.json": json.dumps(np.sin(np.arange(160)).reshape(40, 4).tolist())}


@pytest.fixture
def new_records(tmp_path):
    (folder := tmp_path / "new").mkdir()
    (folder / "records.json").write_text(json.dumps(RECORDS))
    return folder


@pytest.mark.parametrize("root", ["'data'", "{'folder': 'data'}"], ids=["argument", "configuration"])
def test_every_way_to_score_goes_through_the_hooks_and_predict_step(job, tmp_path, new_records, root):
    project = Project(tmp_path, HOOKS.replace("ROOT", root), TRAINING)
    (dollars, error), model = project.stock(new_records), job(project.asked()).succeed().model_dir
    predicted = job({"task": "predict"}, 2, {"model": model, "predict": new_records}).succeed().predictions
    assert_equal([it["dollars"] for it in predicted], dollars)
    tested = job({"task": "test"}, 1, {"model": model, "test": new_records}).succeed()
    assert_equal(tested.metrics[0]["error"], error)
    with serving(model, SAGEMAKER_BATCH="true") as endpoint:
        assert_equal([it["dollars"] for it in endpoint.predict(RECORDS)], dollars)
        lines = "\n".join(map(json.dumps, RECORDS)).encode()
        assert_equal([it["dollars"] for it in endpoint.predict(lines)], dollars)


def test_a_job_that_cannot_tell_where_the_channel_goes_says_what_to_set(job, tmp_path, new_records):
    code = HOOKS.replace("self, root)", "self, root, spare)").replace("Data(ROOT)", "Data('data', 'spare')")
    project = Project(tmp_path, code, TRAINING | {"spare/notes.txt": ""})
    channels = {"model": job(project.asked()).succeed().model_dir, "predict": new_records}
    # With the project sent again, its own data is there to be read.
    assert "set the hyperparameter data.root or data.spare to predict" in (
        job(project.asked(task="predict"), 1, channels).fail()
    )
    predicted = job({"task": "predict", "data.root": "predict"}, 1, channels).succeed().predictions
    assert_equal([it["dollars"] for it in predicted], project.stock(new_records)[0])


def test_a_model_without_a_loader_scores_the_channels_files(job, tmp_path):
    code = """
class Model(Base):
    def predict_step(self, batch):
        return self(batch[0])[:, 0] * 10

model = Model()
make_trainer().fit(model, loader)
report(model.predict_step([PROBE]))
"""
    project = Project(tmp_path, code)
    (folder := tmp_path / "new").mkdir()
    (folder / "a.csv").write_text("w,x,y,z\n" + "".join(",".join(map(str, it)) + "\n" for it in RECORDS))
    (folder / "b.json").write_text(json.dumps(RECORDS))
    np.save(folder / "c.npy", RECORDS)
    channels = {"model": job(project.asked()).succeed().model_dir, "predict": folder}
    lines = sorted(job({"task": "predict"}, 2, channels).succeed().predictions, key=lambda it: it["source"])
    assert [(it["source"], it["index"]) for it in lines] == [
        (name, index) for name in ("a.csv", "b.json", "c.npy") for index in range(3)
    ]
    assert_equal([it["prediction"] for it in lines], project.stock() * 3)
    assert "needs a test_step" in job({"task": "test"}, 1, channels).fail()


def test_the_types_of_the_inputs_are_those_of_training(job, tmp_path):
    code = """
class Model(Base):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(3, 1)

    def training_step(self, batch, _):
        return (self.predict_step(batch) - batch["label"]).square().mean()

    def predict_step(self, batch):
        return (self.net(batch["counts"]) + self.kinds(batch["kind"]))[:, 0] + len(batch["note"][0])

records = [{"counts": x, "kind": n % 3, "note": "ab", "label": x.sum()} for n, x in enumerate(features)]
model = Model()
make_trainer().fit(model, DataLoader(records, 8))
batch = {"counts": torch.tensor([[1.0, 2, 3, 4]]), "kind": torch.tensor([2]), "note": ["abc"]}
report(model.predict_step(batch))
"""
    project, record = Project(tmp_path, code), {"counts": [1, 2, 3, 4], "kind": 2.0, "note": "abc"}
    with serving(job(project.asked()).succeed().model_dir) as endpoint:
        assert_equal(endpoint.predict([record]), project.stock())
        for wrong, cause in [(record | {"kind": 1.5}, b"was int64"), ([1, 2, 3, 4], b"with the keys")]:
            status, body = endpoint.invoke([wrong])
            assert status == 400 and cause in body


def test_a_batch_with_named_fields_is_served(job, tmp_path):
    code = """
import collections
Batch = collections.namedtuple("Batch", "x scale y")

class Model(Base):
    def training_step(self, batch, _):
        return (self.predict_step(batch) - batch.y).square().mean()

    def predict_step(self, batch):
        return self(batch.x)[:, 0] * batch.scale

model = Model()
make_trainer().fit(model, DataLoader([Batch(x, x[0], x.sum()) for x in features], 8))
report(model.predict_step(Batch(PROBE, torch.full([3], 2), None)))
"""
    project = Project(tmp_path, code)
    with serving(job(project.asked()).succeed().model_dir) as endpoint:
        assert_equal(endpoint.predict([{"x": it, "scale": 2} for it in RECORDS]), project.stock())


SCALER = """
class Scaler:
    def transform(self, x):
        return x / self.largest

class Data(L.LightningDataModule):
    def __init__(self, train_file, predict_file):
        super().__init__()
        self.train_file, self.predict_file, self.scaler = train_file, predict_file, Scaler()

    def setup(self, stage):
        if stage == "fit":
            self.scaler.largest, self.mean = read(self.train_file).max() * 3, features.mean(0)

    def train_dataloader(self):
        return loader

    def predict_dataloader(self):
        return DataLoader(self.scaler.transform(read(self.predict_file) - self.mean), batch_size=8)

model, data, trainer = Base(), Data("data/records.json", "other.json"), make_trainer()
trainer.fit(model, data)
data.predict_file = sys.argv[-1] if sys.argv[1:] else data.predict_file
report(trainer.predict(model, data)[0])
"""
OWN_LOADERS = """
import argparse

class Model(Base):
    def __init__(self, args):
        super().__init__()
        self.args = args

    def train_dataloader(self):
        return loader

    def predict_dataloader(self):
        return DataLoader(read(self.args.predict_file), batch_size=8)

model = Model(argparse.Namespace(train_file="data/records.json", predict_file="other.json"))
model.net[1], trainer = nn.Tanh(), make_trainer()
trainer.fit(model)
model.args.predict_file = sys.argv[-1] if sys.argv[1:] else "other.json"
report(trainer.predict(model)[0])
"""


@pytest.mark.parametrize("code", [SCALER, OWN_LOADERS], ids=["fitted data module", "the model's own loaders"])
def test_the_channel_takes_the_place_of_the_path_that_is_named_after_the_task(
    job, tmp_path, new_records, code
):
    read = "def read(file): return torch.tensor(json.loads(Path(file).read_text()))"
    project = Project(tmp_path, read + code, TRAINING | {"other.json": "[[9.0, 9, 9, 9]]"})
    channels = {"model": job(project.asked()).succeed().model_dir, "predict": new_records}
    predicted = job({"task": "predict"}, 1, channels).succeed().predictions
    assert_equal([it["prediction"] for it in predicted], project.stock(new_records / "records.json"))


def test_a_table_gives_each_single_number_of_a_batch_its_column(job, tmp_path):
    code = """
class Model(Base):
    def forward(self, user, item):
        return self.net(PROBE[user])[:, 0] * item

    def training_step(self, batch, _):
        return self(batch[0], batch[1]).square().mean()

model = Model()
make_trainer().fit(model, DataLoader(TensorDataset(torch.arange(40) % 3, features[:, 0]), 8))
report(model(torch.tensor([2]), torch.tensor([0.5])))
"""
    project = Project(tmp_path, code)
    with serving(job(project.asked()).succeed().model_dir) as endpoint:
        for table in (b"2,0.5", b"user,item\n2,0.5"):
            assert_equal(endpoint.predict(table, "text/csv"), project.stock())
        assert b"must be user, item, in that order" in endpoint.invoke(b"item,user\n0.5,2", "text/csv")[1]


@pytest.mark.parametrize("ending", ["", "raise ValueError"], ids=["finished", "failed after its fit"])
def test_a_script_in_double_precision_is_served_in_it(job, tmp_path, ending):
    code = """
torch.set_default_dtype(torch.float64)

class Model(Base):
    def predict_step(self, batch):
        return self(batch[0] @ torch.eye(4)) * 2

model = Model()
make_trainer().fit(model, DataLoader(TensorDataset(features.double(), features[:, :1].double()), 8))
report(model.predict_step([PROBE.double()]))
"""
    done = job(Project(tmp_path / "job", code + ending).asked())
    assert done.start().wait() == [bool(ending)]
    with serving(done.model_dir) as endpoint:
        assert_equal(endpoint.predict(RECORDS), Project(tmp_path, code).stock())


def test_the_parts_of_a_dataclass_are_found_without_running_its_descriptors():
    @dataclasses.dataclass
    class Batch:
        image: torch.Tensor
        mask: object = dataclasses.field(init=False)

    Batch.mask = property(lambda _: 1 / 0)
    assert [(it.name, it.shape) for it, _ in parts_of(Batch(torch.ones(3, 2)))] == [("image", (2,))]
