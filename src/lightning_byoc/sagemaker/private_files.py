"""The names of files and folders that must not leave a user's machine with their code."""

import re
from pathlib import Path

_SECRET = re.compile(
    r"\.env(rc|[._-].*)?|.*\.(env|pem|key|p12|pfx|ppk|jks|keystore|tfstate|tfvars)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|\.(aws|azure|boto|config|docker|gnupg|huggingface|kaggle|kube|ssh|s3cfg|streamlit|comet\.config)"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials)|\..*(_history|token|secret|credential|password|api.?key).*"
    r"|(.*[._-])?(credentials?|secrets?|api.?keys?)([._-]\w+)?\.(json|ya?ml|toml|ini|cfg|csv|txt)|credentials|secrets"
    r"|(kaggle|token|client_secret.*|.*service.?account.*)\.json|.*accesskeys\.csv|((hf|wandb)[_-])?token(\.txt)?",
    re.IGNORECASE,
)
_TEMPLATES = (".example", ".sample", ".template", ".py")


def is_secret(path: Path) -> bool:
    return bool(_SECRET.fullmatch(path.name)) and not path.name.lower().endswith(_TEMPLATES)


def is_within_secret(relative: Path) -> bool:
    """By its own name, or by that of a folder around it."""
    return any(map(is_secret, [relative, *relative.parents]))
