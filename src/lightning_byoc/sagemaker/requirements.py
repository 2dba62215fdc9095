"""Install the job's requirements.txt, and keep the torch that the image was built with."""

import codecs
import os
import re
import shlex
import site
import subprocess
import sysconfig
import tokenize
import venv
from importlib import metadata
from pathlib import Path

from lightning_byoc.launch.variables import set_variable
from lightning_byoc.launch.worker_process import SITE_VARIABLE
from lightning_byoc.sagemaker.failure import JobError

_TORCH_INDEX = "https://download.pytorch.org/whl"
_INCLUDE = re.compile(r"\s*(-[rcf]|--requirement|--constraint|--find-links)[\s=]*(?![\s=]|\w+://)(.+)")


def install_requirements(environment: Path, may_replace_lightning: bool) -> Path:
    """Install into a layer over this Python's packages, so that a rehearsal never changes them."""
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": environment}))
    beneath = (f"import site; site.addsitedir({folder!a})\n" for folder in site.getsitepackages())
    (packages / "beneath.pth").write_text("".join(beneath))
    torch = metadata.version("torch")
    release, _, variant = torch.partition("+")
    pins = environment / "torch.txt"
    vision = metadata.version("torchvision")
    pins.write_text(f"torch=={torch}\ntorchvision=={vision}\ntorchaudio<={release}\n")
    print("Installing requirements.txt.", flush=True)
    kept = "torch|torchvision" if may_replace_lightning else "torch|torchvision|(pytorch[-_])?lightning"
    wanted = _without_pins(Path("requirements.txt").absolute(), environment, kept)
    _pip(environment, "--constraint", str(pins), "--requirement", str(wanted))
    # PyPI's torchaudio needs another CUDA than this torch has, and would fail only once it was imported.
    audio = next(iter(metadata.distributions(name="torchaudio", path=[str(packages)])), None)
    if audio and variant:
        matching = f"torchaudio=={audio.version.partition('+')[0]}+{variant}"
        _pip(environment, "--no-deps", "--index-url", f"{_TORCH_INDEX}/{variant}", matching)
    set_variable("PATH", f"{environment / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}")
    set_variable(SITE_VARIABLE, str(packages))
    return packages


def _pip(environment: Path, *arguments: str) -> None:
    quietly = ["--no-input", "--progress-bar=off", "--quiet", "--disable-pip-version-check"]
    command = [str(environment / "bin" / "python"), "-m", "pip", "install", *quietly, *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    print(result.stdout, end="", flush=True)
    if result.returncode:
        raise JobError(f"requirements.txt cannot be installed: {result.stdout.strip()[-800:]}")


def _without_pins(original: Path, folder: Path, kept: str, parents: tuple[Path, ...] = ()) -> Path:
    """A copy without the `kept` packages, because a `pip freeze` from a laptop pins other versions."""
    if original.resolve() in parents:
        raise JobError(f"{original.name} includes itself.")
    copy = folder / f"{len(list(folder.iterdir()))}-{original.name}"
    copy.touch()
    lines = []
    for line in _logical_lines(original):
        if package := re.match(rf"\s*({kept})(?![\w.-])", line, re.IGNORECASE):
            name = "Lightning" if "lightning" in package[1].lower() else "torch"
            print(f"Passing over '{line.strip()}' in {original.name}: {name} stays as it is.", flush=True)
            # Its extras are other packages, which the job still needs.
            lines += re.findall(r"^\s*[\w-]+\[.*?\]", line)
        elif re.match(r"\s*torchaudio(?![\w.-])", line, re.IGNORECASE):
            lines.append("torchaudio")
        elif included := _INCLUDE.match(line):
            path = original.parent / os.path.expandvars(shlex.split(included[2])[0])
            if included[1] not in ("-f", "--find-links"):
                path = _without_pins(path, folder, kept, (*parents, original.resolve()))
            lines.append(f"{included[1]} {shlex.quote(str(path))}" if path.exists() else line)
        else:
            lines.append(line)
    copy.write_text("\n".join(lines), encoding="utf-8-sig")
    return copy


def _logical_lines(file: Path) -> list[str]:
    """As pip reads them. PowerShell writes UTF-16, and a comment may name the encoding."""
    try:
        content = file.read_bytes()
        if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding = "utf-32"
        elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        else:
            head = iter(content.decode(errors="ignore").encode().splitlines(keepends=True))
            encoding, _ = tokenize.detect_encoding(head.__next__)
        text = content.decode(encoding, errors="replace")
    except (OSError, SyntaxError) as error:
        raise JobError(f"{file.name} cannot be read: {error}") from error
    lines = [re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines()]
    return "\n".join(lines).replace("\\\n", "").splitlines()
