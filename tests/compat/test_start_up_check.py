"""A job on a Lightning that has renamed what the container overrides fails at once, and says why."""

import ast
import pkgutil
from importlib.metadata import requires

import pytest

from lightning_byoc.compat.check import PRIVATE_NAMES, SUPPORTED, check_private_names
from support import PROBE, REPOSITORY

# These loggers need their trackers installed. The names are read before they are set, which fails loudly.
READ_FIRST = {"_run_id", "_id"}
OUR_OWN = {"_validates", "is_stock", "saves_streams", "_stateful_streams"}


def overridden_names(tree):
    """What the code assigns on another's object, patches, or defines in a subclass of a private class."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, "__class__"):
                pass
            case ast.Attribute(_, name, ast.Store()) if name.startswith("_"):
                yield name
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name), ast.Store()):
                yield name
            case ast.Call(ast.Name("patch_method"), [_, ast.Constant(name), _]):
                yield name
            case ast.ClassDef(_, [ast.Name(base)], _, body) if base.startswith("_"):
                yield from (it.name for it in body if isinstance(it, ast.FunctionDef) and "__" not in it.name)


def test_every_name_that_compat_overrides_is_checked():
    files = (REPOSITORY / "src/lightning_byoc/compat").glob("*.py")
    overridden = {name for file in files for name in overridden_names(ast.parse(file.read_text()))}
    checked = {name.rpartition(".")[2] for _, _, names in PRIVATE_NAMES for name in names.split()}
    documented = {"callbacks", "rank"}
    assert {"_run", "_sync_dist", "_training_step", "skip"} <= overridden
    assert overridden - checked == READ_FIRST | OUR_OWN | documented


def test_the_named_versions_are_those_that_the_package_requires():
    (required,) = (it for it in requires("lightning-byoc") if it.startswith("lightning<"))
    assert set(required.removeprefix("lightning").split(",")) == set(SUPPORTED[len("lightning") :].split(","))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("lightning.pytorch.loops:_TrainingEpochLoop", "_broadcast_sigterm_tensor"),
        ("lightning.pytorch.loops", "_FitLoop"),
        ("lightning:Trainer", "_run"),
        ("torchmetrics:Metric", "_sync_dist"),
    ],
)
def test_a_missing_name_is_named(monkeypatch, owner, name):
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(ImportError, match=f"supports {SUPPORTED}.*'{name}'"):
        check_private_names()


@pytest.mark.slow
def test_it_is_the_jobs_failure_reason_before_any_step(job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        (REPOSITORY / "tests/support/offline/sitecustomize.py").read_text()
        + "def rename(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'lightning_byoc.compat.check':\n"
        "        from lightning.pytorch.loops import _TrainingEpochLoop as loop\n"
        "        if hasattr(loop, '_broadcast_sigterm_tensor'): del loop._broadcast_sigterm_tensor\n"
        "sys.addaudithook(rename)\n"
    )
    made = job({"recipe": PROBE}, variables={"PYTHONPATH": str(tmp_path)}, cold=True)
    reason = made.fail()
    assert SUPPORTED in reason and "_broadcast_sigterm_tensor" in reason and not made.seen("train")
