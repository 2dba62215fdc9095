"""An export holds what predicting needs, and no records, unrelated files or secrets."""

import shutil
import struct

import pytest

from support.exports import FIT, Project, assert_equal, holders, in_a_new_process

ROWS = [[(7 * row + 3 * column) % 41 / 16 - 1 for column in range(4)] for row in range(40)]
PATIENTS = "".join(f"Made-Up Patient {n},{','.join(map(str, row))}\n" for n, row in enumerate(ROWS))
READ = """
ROWS = list(csv.reader(open("patients.csv")))
NAMES, X = [row[0] for row in ROWS], torch.tensor([[float(it) for it in row[1:]] for row in ROWS])
loader = DataLoader(TensorDataset(X, X.sum(1, keepdim=True)), 8)
"""
DATA_MODULE = """
class Data(L.LightningDataModule):
    def __init__(self, names, x, held_out):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.hparams.x, X.sum(1, keepdim=True)), 8)

model = Base()
make_trainer().fit(model, Data(NAMES, X, {"rows": ROWS[:9]}))
report(model(PROBE))
"""
MODEL_HOLDS_THEM = """
class Model(Base):
    def __init__(self, rows, x):
        super().__init__()
        self.save_hyperparameters()
        self.rows, self.copy, self.seen = rows, x.numpy().copy(), []
        self.columns = json.loads(Path("columns.json").read_text())
        self.count = len(Path("patients.csv").read_text())

    def training_step(self, batch, _):
        self.seen.append({"x": batch[0].clone()})
        self.last = batch[0]
        return super().training_step(batch, _) + 0 * len(NAMES)

    def train_dataloader(self):
        return loader

model = Model(ROWS, X)
make_trainer().fit(model)
report(model(PROBE))
"""
COLLECTED = """
import pandas as pd

class Model(Base):
    def setup(self, stage):
        self.series, self.mistakes, self.classes = X.flatten().numpy().copy(), [], ["low", "high"]

    def on_train_epoch_end(self):
        self.mistakes.append(f"wrong: {NAMES[3]}")
        self.worst = pd.DataFrame({"name": NAMES[:3]})

    def forward(self, x):
        return self.net(x) * len(self.classes)

model = Model()
make_trainer().fit(model, loader)
report(model(PROBE))
"""
FILES = {"patients.csv": PATIENTS, "notes.md": "Made-Up Patient 3 has left.", "columns.json": '["a", "b"]'}


@pytest.mark.parametrize(
    "code", [DATA_MODULE, MODEL_HOLDS_THEM, COLLECTED], ids=["data module", "model", "collected"]
)
def test_no_record_is_exported(job, tmp_path, code):
    project = Project(tmp_path, READ + code, FILES)
    stock, done = project.stock(), job(project.asked()).succeed()
    assert_equal(in_a_new_process(done.model_dir), stock)
    for needle in (b"Made-Up Patient", *(struct.pack("<4f", *ROWS[row]) for row in (0, 5, 39))):
        assert holders(done.model_dir, needle) == []
    listed = next(line for line in done.log.splitlines() if line.startswith("The model holds"))
    assert all(str(it.relative_to(done.model_dir)) in listed for it in done.model_dir.rglob("*.*"))


def test_records_and_files_that_a_prediction_needs_are_exported_and_no_others(job, tmp_path):
    code = """
class Model(Base):
    def __init__(self):
        super().__init__()
        self.neighbours, self.names = X, NAMES

    def forward(self, x):
        return self.net(x) + torch.cdist(x, self.neighbours).min(1, keepdim=True).values

    def predict_step(self, batch):
        Path("predicted.txt").write_text("a side effect")
        return self(batch) * len(json.loads(Path(__file__).with_name("columns.json").read_text()))

model = Model()
make_trainer().fit(model, loader)
report(model(PROBE) * 2)
"""
    project = Project(tmp_path, READ + code, FILES)
    stock, done = project.stock(), job(project.asked()).succeed()
    shutil.rmtree(project.folder)
    assert_equal(in_a_new_process(done.model_dir, "report(load_model(MODEL).predict_step(PROBE))"), stock)
    assert "needs to predict: neighbours." in done.log and holders(done.model_dir, b"Made-Up Patient") == []
    assert not [*done.hosts[0].root.rglob("predicted.txt")]


def test_no_secret_is_exported(job, tmp_path):
    code = """
import argparse, yaml
from omegaconf import OmegaConf
API_KEY = "FAKE-secret-in-the-code-0000"

class Model(Base):
    def __init__(self, config, words, auth=None, key=None, login=None):
        super().__init__()
        self.save_hyperparameters(ignore=["auth", "key", "login"])
        self.key, self.login, self.other = key, login, config["api_key"]
        self.tree = OmegaConf.create({"hub_token": "-".join(["FAKE", "secret", "in", "a", "node"])})

    def forward(self, x):
        return self.net(x) * yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())["scale"]

parser = argparse.ArgumentParser()
for name in ("--hf-token", "--database", "--login"):
    parser.add_argument(name)
words = parser.parse_args()
config = yaml.safe_load(Path("config.yaml").read_text())
model = Model(config, words, words.hf_token, os.environ.get("WANDB_API_KEY"), words.login)
del words.login
"""
    arguments = ["--hf-token", "FAKE-secret-flag-0000", "--login", "FAKE-secret-ignored-0000"]
    arguments += ["--database", "postgresql://me:FAKE-secret-url-0000@db.invalid/records"]
    project = Project(tmp_path, code + FIT, {"config.yaml": "scale: 2\napi_key: FAKE-secret-config-0000\n"})
    done = job(project.asked(*arguments), variables={"WANDB_API_KEY": "FAKE-secret-variable-0000"}).succeed()
    assert holders(done.model_dir, b"FAKE-secret") == []
    assert_equal(in_a_new_process(done.model_dir), project.stock(*arguments))


def test_a_teacher_that_only_training_calls_is_not_exported(job, tmp_path):
    code = """
teacher = nn.Linear(4, 1)
nn.init.constant_(teacher.weight, 0.3125)

class Model(Base):
    def training_step(self, batch, _):
        target = teacher(batch[0]).detach()
        return (self(batch[0].double().float()) - target).square().mean()

model = Model()
"""
    project = Project(tmp_path, code + FIT)
    done = job(project.asked()).succeed()
    assert_equal(in_a_new_process(done.model_dir), project.stock())
    assert holders(done.model_dir, struct.pack("<4f", *[0.3125] * 4)) == []


def test_a_table_of_the_datas_size_stays_in_a_model_that_was_never_tried(job, tmp_path):
    code = """
class Model(Base):
    def forward(self, x):
        return self.net(x) + self.positions[:3, :1].sum()

model = Model()
model.positions = torch.randn(40, 2)
"""
    failed = job(Project(tmp_path / "job", code + FIT + "raise ValueError").asked())
    assert "ValueError" in failed.fail()
    assert_equal(in_a_new_process(failed.model_dir), Project(tmp_path, code + FIT).stock())


def test_a_file_in_a_folder_of_secrets_never_joins_an_export(job, tmp_path):
    code = """
from safetensors.torch import load_file, save_file
os.mkdir("secrets")
save_file({"scale": torch.ones(1)}, "secrets/scale.bin")

class Model(Base):
    def forward(self, x):
        return self.net(x) * load_file(self.file)["scale"]

model = Model()
model.file = "secrets/scale.bin"
"""
    failed = job(Project(tmp_path, code + FIT).asked())
    assert "in a clean process" in failed.fail() and not [*failed.model_dir.rglob("scale.bin")]
