"""A mistake that the user can mend ends a command with one line, and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_byoc.sagemaker.failure import JobError

# The libraries that only some commands need, and the extra that brings each.
_EXTRAS = {
    **dict.fromkeys(["boto3", "botocore", "platformdirs"], "cloud"),
    **dict.fromkeys(["fastapi", "uvicorn"], "serve"),
    "optuna": "tune",
}


@contextmanager
def errors_as_messages(command: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        top, _, inner = (error.name or "").partition(".")
        package = inner.partition(".")[0]
        is_removable = top == "lightning_byoc" and package in ("client", "serving")
        if is_removable and not Path(__file__).parents[1].joinpath(package, "__init__.py").is_file():
            sys.exit(f"byoc {command} needs {top}.{package}, which was removed from this installation.")
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"byoc {command} needs {top}: pip install 'lightning-byoc[{_EXTRAS[top]}]'")
    except (JobError, OSError) as error:
        sys.exit(f"byoc {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(f"byoc {command}: interrupted.")
