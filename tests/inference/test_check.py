"""A clean process loads each export. If that is not the trained model, the job fails and says why."""

import pytest

from support.exports import FIT, Project

STEP_ALONE = """
class Model(L.LightningModule):
    configure_optimizers = Base.configure_optimizers

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch, _):
        return (self.net(batch[0]) * float(os.environ.get("SCALE", 1)) - batch[1]).square().mean()

model = Model()
make_trainer().fit(model, loader)
"""


def with_forward(expression, before=""):
    model = f"class Model(Base):\n    def forward(self, x):\n        return {expression}"
    return f"{before}\n{model}\nmodel = Model(){FIT}"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            with_forward("self.net(x) * float(os.environ.get('SCALE', 1))"),
            "gives other outputs in predict_step",
        ),
        (
            with_forward("self.net(x) * float(os.environ['SCALE'])"),
            "fails in predict_step: KeyError: 'SCALE'",
        ),
        (with_forward("self.net(x) * float(open('CACHE').read())"), "It tried to use /"),
        (with_forward("self.net(x)", "nn.ReLU.forward = lambda _, x: x.tanh()"), "gives other outputs"),
        (STEP_ALONE, "gives other outputs in training_step"),
    ],
    ids=["variable", "required variable", "cache", "patched library", "no forward"],
)
def test_a_model_that_needs_its_job_fails_it_and_still_delivers_the_weights(job, tmp_path, code, cause):
    (tmp_path / "cache").write_text("2")
    project = Project(tmp_path, code.replace("CACHE", str(tmp_path / "cache")))
    failed = job(project.asked(), variables={"SCALE": "2"})
    assert cause in failed.fail()
    assert failed.weights and not failed.config["finished"]


def test_the_check_can_be_turned_off(job, tmp_path):
    project = Project(tmp_path, with_forward("self.net(x) * float(os.environ['SCALE'])"))
    assert job(project.asked(check_export=False), variables={"SCALE": "2"}).succeed().config["finished"]


def test_outputs_that_never_repeat_are_no_alarm(job, tmp_path):
    project = Project(tmp_path, with_forward("self.net(x) + np.random.default_rng().normal()"))
    assert job(project.asked()).succeed().config["finished"]


def test_a_model_that_could_not_be_loaded_fails_as_training_begins(job, tmp_path):
    code = """
class Model(Base):
    width = int(os.environ["WIDTH"])

make_trainer(max_epochs=-1).fit(Model(), loader)
"""
    reason = job(Project(tmp_path, code).asked(), 2, variables={"WIDTH": "2"}).fail()
    assert "does not load: KeyError: 'WIDTH'" in reason and "as training began" in reason


def test_the_step_of_the_check_leaves_nothing_in_the_scripts_files_or_log(job, tmp_path):
    code = """
class Model(Base):
    def predict_step(self, batch):
        print("a prediction")
        self.file.write("a prediction")
        with open("more.txt", "a") as more:
            more.write("a prediction")
        return self(batch[0])

model = Model()
model.file = open("steps.txt", "w")
Path("more.txt").write_text("the script's")
"""
    done = job(Project(tmp_path, code + FIT).asked(check_export=False)).succeed()
    assert [(done.data_dir / it).read_text() for it in ("steps.txt", "more.txt")] == ["", "the script's"]
    assert "a prediction" not in done.log


def test_the_early_check_of_one_fit_is_not_confused_by_the_next(job, tmp_path):
    code = """
import time
make_trainer(max_epochs=1).fit(Base(), loader)
model = Base()
model.net[1] = nn.Tanh()
waits = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda *_: time.sleep(2))
make_trainer(callbacks=[waits]).fit(model, loader)
"""
    assert job(Project(tmp_path, code).asked()).succeed().config["finished"]
